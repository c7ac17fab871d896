// From the engine's outputs to a value for each pixel: `masks`, `semantic` or `depth`, and then `finish`.
#include "structs.cuh"

// The first three read a map at a view's pixels. Their twin is backends/cpu.py.
//
// A graph's grid cannot follow the size of a frame, so each thread takes as many pixels as it must. blockIdx.y is
// the frame. All three kernels have the same arguments.

// The two cells around a pixel along one axis, and the share of the way from the first to the second.
struct Between {
  int first, second;
  float share;

  __device__ float of(float start, float end) const { return start + (end - start) * share; }
};

__device__ inline float cell_of(const Sampling& axis, int pixel) {
  return clamp(axis.origin + axis.step * float(pixel), axis.low, axis.high);
}

__device__ inline Between cells_around(const Sampling& axis, int pixel) {
  const float cell = cell_of(axis, pixel);
  return {int(floorf(cell)), int(ceilf(cell)), cell - floorf(cell)};
}

// The channels of a map at one pixel, each interpolated across first and then down.
struct Bilinear {
  const Between x, y;
  const Values top_left, top_right, bottom_left, bottom_right;

  __device__ Bilinear(const View& map, const OutputBuffer& buffer, int pixel)
      : x(cells_around(buffer.across, pixel % buffer.width)),
        y(cells_around(buffer.down, pixel / buffer.width)),
        top_left(map, blockIdx.y, y.first, x.first),
        top_right(map, blockIdx.y, y.first, x.second),
        bottom_left(map, blockIdx.y, y.second, x.first),
        bottom_right(map, blockIdx.y, y.second, x.second) {}

  __device__ float operator[](int channel) const {
    return y.of(x.of(top_left[channel], top_right[channel]), x.of(bottom_left[channel], bottom_right[channel]));
  }
};

__device__ inline int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int thread_count() { return gridDim.x * blockDim.x; }

// The mask of each kept box, inside that box and at one bit a pixel. images/masks.py describes the words.
//
// A warp makes a tile of 32 by 32 pixels, a lane for each column. A cell of the map is many pixels high, so a
// lane sums the prototypes once for each row of cells, and not for each pixel.

// One box's logits along a column of pixels.
struct Column {
  const Task& task;
  const int row;
  const Between x;

  // At one row of cells. A box without coefficients has a plane of its own.
  __device__ float at(int cell_row) const {
    const Values left(task.map, blockIdx.y, cell_row, x.first), right(task.map, blockIdx.y, cell_row, x.second);
    if (!task.extra_count) return x.of(left[row], right[row]);
    const Values coefficients = extras_of(task, blockIdx.y, row);
    float left_sum = 0, right_sum = 0;
#pragma unroll 8
    for (int i = 0; i < task.extra_count; ++i) {
      left_sum += coefficients[i] * left[i];
      right_sum += coefficients[i] * right[i];
    }
    return x.of(left_sum, right_sum);
  }
};

// The word of the tile's row that has this lane's number. `is_inside` is false for a column beyond the box.
__device__ uint32_t make_tile(const Column& column, bool is_inside, const Sampling& down, int top, int rows,
                              int& non_finite) {
  uint32_t own_word = 0;
  Between known = {-1, -1, 0};
  float above = 0, below = 0;
  for (int i = 0; i < rows; ++i) {
    const Between y = cells_around(down, top + i);
    if (y.first != known.first) above = y.first == known.second ? below : column.at(y.first);
    if (y.second != known.second) below = y.second == y.first ? above : column.at(y.second);
    known = y;
    const float logit = y.of(above, below);
    non_finite += is_inside && !isfinite(logit);
    const uint32_t word = __ballot_sync(ALL_LANES, is_inside && isfinite(logit) && logit > 0);
    if (i == threadIdx.x % 32) own_word = word;
  }
  return own_word;
}

// The masks lie one after the other. If they do not fit, the host sees that, makes room, and runs the batch again.
extern "C" __global__ void masks(const Task* __restrict__ task_params, const OutputBuffer* __restrict__ buffers,
                                 const int*, Kept* kept_boxes, StageClock*) {
  const Task task = *task_params;
  const OutputBuffer buffer = buffers[blockIdx.y];
  Kept& kept = kept_boxes[blockIdx.y];
  const int lane = threadIdx.x % 32, count = kept.count;
  int tile = thread_number() / 32, non_finite = 0;
  int64_t first_word = 0;
  for (int box = 0; box < count; ++box) {
    const auto edge = [&](int side, int whole) { return task.extra_count ? int(ceilf(kept.xyxy[box][side])) : whole; };
    const int left = edge(0, 0), top = edge(1, 0), right = edge(2, buffer.width), bottom = edge(3, buffer.height);
    const int height = bottom - top, across = (right - left + 31) / 32, tiles = across * ((height + 31) / 32);
    if (4 * (first_word + across * height) > buffer.bytes) break;
    for (; tile < tiles; tile += thread_count() / 32) {
      const int x = left + tile % across * 32 + lane, y = tile / across * 32, rows = min(32, height - y);
      const Column column = {task, kept.row[box], cells_around(buffer.across, x)};
      const uint32_t word = make_tile(column, x < right, buffer.down, top + y, rows, non_finite);
      if (lane < rows) static_cast<uint32_t*>(buffer.data)[first_word + tile % across * height + y + lane] = word;
    }
    tile -= tiles;
    first_word += across * height;
  }
  if (non_finite) atomicAdd(&kept.non_finite, non_finite);
}

// The class of each pixel of a view in the first half of its output buffer, and how likely that is in the second.

struct Choice {
  float number;  // NaN if a value is not finite
  float likelihood;
};

// Class numbers are never interpolated, which would invent classes at each border.
__device__ inline Choice nearest_class(const Task& task, const OutputBuffer& buffer, int pixel) {
  const float x = cell_of(buffer.across, pixel % buffer.width), y = cell_of(buffer.down, pixel / buffer.width);
  return {Values(task.map, blockIdx.y, int(y + 0.5f), int(x + 0.5f))[0], 0};
}

// The softmax's sum is kept relative to the best value so far, so one pass is enough.
__device__ inline Choice best_class(const Task& task, const OutputBuffer& buffer, int pixel) {
  const Bilinear values(task.map, buffer, pixel);
  const bool are_logits = task.meaning == MEANING_LOGITS;
  const int backgrounds = task.map_channels == 1;  // a single channel is one class against the background
  float best = !backgrounds ? values[0] : are_logits ? 0 : 1 - values[0];
  float total = 1, zero_or_nan = best - best;
  int number = 0;
#pragma unroll 4
  for (int i = 1; i < task.map_channels + backgrounds; ++i) {
    const float value = values[i - backgrounds], ratio = __expf(-fabsf(value - best));
    total = value > best ? total * ratio + 1 : total + ratio;
    number = value > best ? i : number;
    best = fmaxf(best, value);
    zero_or_nan += value - value;
  }
  return {number + zero_or_nan, are_logits ? 1 / total : best};
}

// A thread takes four pixels at a time, so that a warp sends 128 bytes to the host at once.
extern "C" __global__ void semantic(const Task* __restrict__ task_params, const OutputBuffer* __restrict__ buffers,
                                    const int* __restrict__ class_ids, Kept* kept, StageClock* clock) {
  if (thread_number() == 0 && blockIdx.y == 0) clock->inferred = now_ns();
  const Task task = *task_params;
  const OutputBuffer buffer = buffers[blockIdx.y];
  const int pixels = buffer.width * buffer.height;
  class_ids += blockIdx.y * task.class_count;
  uint32_t* words = static_cast<uint32_t*>(buffer.data);
  int non_finite = 0;
  for (int word = thread_number(); 4 * word < pixels; word += thread_count()) {
    uint32_t classes = 0, confidences = 0;
    for (int pixel = 4 * word; pixel < min(4 * word + 4, pixels); ++pixel) {
      const Choice choice =
          task.meaning == MEANING_CLASSES ? nearest_class(task, buffer, pixel) : best_class(task, buffer, pixel);
      const int class_id = choice.number >= 0 && choice.number < task.class_count ? class_ids[int(choice.number)] : -1;
      classes |= uint32_t(class_id < 0 ? NO_CLASS : class_id) << pixel % 4 * 8;
      confidences |= uint32_t(class_id < 0 ? 0 : rintf(255 * clamp(choice.likelihood, 0, 1))) << pixel % 4 * 8;
      non_finite += !isfinite(choice.number);
    }
    words[word] = classes;
    if (task.meaning != MEANING_CLASSES) words[buffer.bytes / 8 + word] = confidences;
  }
  if (non_finite) atomicAdd(&kept[blockIdx.y].non_finite, non_finite);
}

// The depth of each pixel of a view, or NaN.

extern "C" __global__ void depth(const Task* __restrict__ task_params, const OutputBuffer* __restrict__ buffers,
                                 const int*, Kept* kept, StageClock* clock) {
  if (thread_number() == 0 && blockIdx.y == 0) clock->inferred = now_ns();
  const Task task = *task_params;
  const OutputBuffer buffer = buffers[blockIdx.y];
  const bool is_inverse = task.meaning == MEANING_INVERSE || task.meaning == MEANING_INVERSE_METRES;
  int non_finite = 0;
  for (int pixel = thread_number(); pixel < buffer.width * buffer.height; pixel += thread_count()) {
    const float value = Bilinear(task.map, buffer, pixel)[0] * task.scale + task.offset;
    const float far = !is_inverse ? value : value > 0 ? 1 / value : INFINITY;
    static_cast<float*>(buffer.data)[pixel] = isfinite(value) && far > 0 ? far : NAN;
    non_finite += !isfinite(value);
  }
  if (non_finite) atomicAdd(&kept[blockIdx.y].non_finite, non_finite);
}

// Tells the host what is only known once every block of a map's kernel has ended. One block for each frame.

extern "C" __global__ void finish(Kept* kept, const StageClock* clock, Result* results) {
  results[blockIdx.x].non_finite = kept[blockIdx.x].non_finite;
  results[blockIdx.x].clock = {clock->started, clock->preprocessed, clock->inferred, now_ns()};
  kept[blockIdx.x].non_finite = 0;
}
