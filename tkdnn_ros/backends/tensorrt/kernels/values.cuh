// Reads the engine's outputs, as models/head.py describes them. Twin of models/head_values.py.
#pragma once

#include "structs.cuh"

// One row's values in one view. Arithmetic is FP32, whatever the engine gives.
struct Values {
  const View view;
  const size_t start;

  __device__ Values(const View& of, int frame, int anchor, int cell)
      : view(of), start(size_t(frame) * of.frame_stride + anchor * of.anchor_stride + cell * of.cell_stride) {}

  template <typename Stored>
  __device__ float load(int channel) const {
    return float(__ldg(static_cast<const Stored*>(view.data) + start + channel * view.channel_stride));
  }

  __device__ float operator[](int channel) const { return view.is_half ? load<__half>(channel) : load<float>(channel); }

  // The largest of the first `count` values, or NaN if one of them is not finite.
  // With no branch between them, the loads of a step wait for memory together and not in turn.
  template <typename Stored>
  __device__ float peak(int count) const {
    float largest = -INFINITY, zero_or_nan = 0;
    for (int base = 0; base < count; base += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value = load<Stored>(min(base + i, count - 1));
        largest = fmaxf(largest, value);
        zero_or_nan += value - value;
      }
    }
    return largest + zero_or_nan;
  }
};

// The coefficients, keypoints or angle of one row.
__device__ inline Values extras_of(const Task& task, int frame, int row) {
  return Values(task.extras, frame, row / task.level_cells, row % task.level_cells);
}
