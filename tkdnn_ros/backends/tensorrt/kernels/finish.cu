// Tells the host what is only known once every block of a map's kernel has ended. One block for each frame.
#include "structs.cuh"

extern "C" __global__ void finish(Kept* kept, const StageClock* clock, Result* results) {
  results[blockIdx.x].non_finite = kept[blockIdx.x].non_finite;
  results[blockIdx.x].clock = {clock->started, clock->preprocessed, clock->inferred, now_ns()};
  kept[blockIdx.x].non_finite = 0;
}
