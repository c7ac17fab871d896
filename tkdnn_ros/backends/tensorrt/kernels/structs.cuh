// What the host and the kernels share. __init__.py mirrors these layouts, and defines the upper-case constants.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

constexpr uint32_t ALL_LANES = 0xffffffff;

// Two neighbouring source columns or rows, and their weights out of 2048. `first` < 0 is padding.
struct alignas(8) Tap {
  int16_t first, second, first_weight, second_weight;
};

struct FrameParams {
  const uint8_t* pixels;
  int32_t width, height, step;
  int32_t layout, pixel_bytes, sample_bytes, big_endian, unused_bits;
  int32_t offsets[3];
  int32_t black, luma, blue_u, green_u, green_v, red_v;  // a YuvMatrix
  int32_t is_mapped;    // `pixels` is host memory
  int32_t is_sideways;  // the column taps then count the frame's rows, and the row taps its columns
  int32_t view_width, view_height;
  float left, top, scale_x, scale_y;
};

// One axis of a crop. Its pixel k of `length` is the frame's `first + direction * k`, and it is resized to `size`
// pixels of the network's input, from `start` on. `scale` is length over size.
struct CropAxis {
  double scale;
  int32_t length, first, direction, start, size;
};

struct CropParams {
  FrameParams frame;  // without the view's size and place
  CropAxis across, down;
};

// A line with round ends. Or, where `shades` is not negative, a caption from corner to corner, whose pixels' shades lie
// that many bytes after the first mark.
struct Mark {
  int32_t x0, y0, x1, y1, radius, shades, blue, green, red;
};

struct Annotation {
  FrameParams frame;  // without the view's size and place
  uint8_t* canvas;    // BGR, of the frame's size
  const Mark* marks;
  int32_t count;
};

struct SelectionParams {
  float threshold, nms_iou;
  int32_t max_detections, is_agnostic;
};

struct View {
  const void* data;  // null where the head has no such value
  int32_t is_half, frame_stride, channel_stride, cell_stride, anchor_stride;
};

struct Level {
  View boxes, scores, objectness, class_index;
  int32_t first_row, end_row, cells;
};

struct Head {
  const Level* levels;
  const float* priors;
  int32_t rows, channels, corners;
  int32_t centre_activation, size_activation, objectness_activation, score_activation;
  int32_t nms, max_candidates;
  float size_gain, nms_beta;
};

// Decode counts up, and NMS leaves them at zero for the next batch.
struct Counts {
  uint32_t candidates, non_finite;
};

// Events between the kernels of a graph would cost more than the kernels, so these read the clock themselves.
struct StageClock {
  unsigned long long started, preprocessed, inferred, finished;
};

struct Result {
  StageClock clock;
  int32_t count, non_finite;
  float xyxy[MAX_DETECTIONS][4];
  float score[MAX_DETECTIONS];
  int32_t class_id[MAX_DETECTIONS];
};

// What a head has besides boxes. In `map`, an anchor is a row of cells, and a cell is a column.
struct Task {
  View extras, map;
  int32_t level_cells, extra_count, is_oriented;
  int32_t map_channels, class_count, meaning;
  float scale, offset;
};

// What the kernels after NMS need of one frame's Result, which is in host memory and slow to read.
struct Kept {
  int32_t count, non_finite;
  int32_t row[MAX_DETECTIONS];
  float xyxy[MAX_DETECTIONS][4];
};

// Pixel i of a view lies at cell `origin + step * i` of the map, within these limits.
struct Sampling {
  float origin, step, low, high;
};

// The host memory for one view's masks or maps.
struct OutputBuffer {
  void* data;
  int64_t bytes;
  int32_t width, height;
  Sampling across, down;
};

// A candidate as one number: a larger key is a higher score or, at equal scores, an earlier row and channel.
// Keys are unique, so their order does not depend on which thread wrote first.
using Key = unsigned long long;

__device__ inline Key make_key(float score, uint32_t index) { return Key(__float_as_uint(score)) << 32 | ~index; }
__device__ inline float score_of(Key key) { return __uint_as_float(key >> 32); }
__device__ inline uint32_t index_of(Key key) { return ~uint32_t(key); }

__device__ inline unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }


// One row's values in one view of the engine's outputs, as `read_view` in models/head.py reads them.
// Arithmetic is FP32, whatever the engine gives.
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
