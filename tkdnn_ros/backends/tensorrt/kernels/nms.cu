// NMS for a plain detector.
#include "nms.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
    nms(const Head* __restrict__ head, const SelectionParams* __restrict__ selection, const int* __restrict__ class_ids,
        const FrameParams* __restrict__ frames, const float4* __restrict__ boxes, const Key* __restrict__ keys,
        Counts* counts, const StageClock* clock, Result* results) {
  select_boxes<false>(head, selection, class_ids, frames, boxes, keys, counts, clock, results, {}, nullptr, nullptr);
}
