// The mask of each kept box, inside that box and at one bit a pixel. images/masks.py describes the words.
//
// A warp makes a tile of 32 by 32 pixels, a lane for each column. A cell of the map is many pixels high, so a
// lane sums the prototypes once for each row of cells, and not for each pixel.
#include "maps.cuh"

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
extern "C" __global__ void masks(const Task* __restrict__ task_params, const Canvas* __restrict__ canvases, const int*,
                                 Kept* kept_boxes, StageClock*) {
  const Task task = *task_params;
  const Canvas canvas = canvases[blockIdx.y];
  Kept& kept = kept_boxes[blockIdx.y];
  const int lane = threadIdx.x % 32, count = kept.count;
  int tile = thread_number() / 32, non_finite = 0;
  int64_t first_word = 0;
  for (int box = 0; box < count; ++box) {
    const auto edge = [&](int side, int whole) { return task.extra_count ? int(ceilf(kept.xyxy[box][side])) : whole; };
    const int left = edge(0, 0), top = edge(1, 0), right = edge(2, canvas.width), bottom = edge(3, canvas.height);
    const int height = bottom - top, across = (right - left + 31) / 32, tiles = across * ((height + 31) / 32);
    if (4 * (first_word + across * height) > canvas.bytes) break;
    for (; tile < tiles; tile += thread_count() / 32) {
      const int x = left + tile % across * 32 + lane, y = tile / across * 32, rows = min(32, height - y);
      const Column column = {task, kept.row[box], cells_around(canvas.across, x)};
      const uint32_t word = make_tile(column, x < right, canvas.down, top + y, rows, non_finite);
      if (lane < rows) static_cast<uint32_t*>(canvas.data)[first_word + tile % across * height + y + lane] = word;
    }
    tile -= tiles;
    first_word += across * height;
  }
  if (non_finite) atomicAdd(&kept.non_finite, non_finite);
}
