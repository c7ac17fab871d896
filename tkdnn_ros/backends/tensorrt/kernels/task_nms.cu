// NMS for boxes with masks, keypoints or angles. It is a kernel of its own, so that plain detectors pay nothing.
#include "nms.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
    task_nms(const Head* __restrict__ head, const SelectionParams* __restrict__ selection,
             const int* __restrict__ class_ids, const FrameParams* __restrict__ frames,
             const float4* __restrict__ boxes, const Key* __restrict__ keys, Counts* counts, const StageClock* clock,
             Result* results, const Task* __restrict__ task, Kept* kept, float* table) {
  select_boxes<true>(head, selection, class_ids, frames, boxes, keys, counts, clock, results, *task, kept, table);
}
