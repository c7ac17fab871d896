// The depth of each pixel of a view, or NaN.
#include "maps.cuh"

extern "C" __global__ void depth(const Task* __restrict__ task_params, const Canvas* __restrict__ canvases, const int*,
                                 Kept* kept, StageClock* clock) {
  if (thread_number() == 0 && blockIdx.y == 0) clock->inferred = now_ns();
  const Task task = *task_params;
  const Canvas canvas = canvases[blockIdx.y];
  const bool is_inverse = task.meaning == MEANING_INVERSE || task.meaning == MEANING_INVERSE_METRES;
  int non_finite = 0;
  for (int pixel = thread_number(); pixel < canvas.width * canvas.height; pixel += thread_count()) {
    const float value = Bilinear(task.map, canvas, pixel)[0] * task.scale + task.offset;
    const float far = !is_inverse ? value : value > 0 ? 1 / value : INFINITY;
    static_cast<float*>(canvas.data)[pixel] = isfinite(value) && far > 0 ? far : NAN;
    non_finite += !isfinite(value);
  }
  if (non_finite) atomicAdd(&kept[blockIdx.y].non_finite, non_finite);
}
