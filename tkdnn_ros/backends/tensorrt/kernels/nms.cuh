// Greedy per-class NMS, and the way back to the view's pixels. Twin of backends/cpu/nms.py.
//
// Taking candidates by falling score and stopping at max_detections gives the same boxes as a full NMS.
// So only the best few hundred are sorted at a time, and a crowded frame costs little more than an empty one.
#pragma once

#include "oriented.cuh"
#include "values.cuh"

constexpr int CHUNK = NMS_THREADS, WARPS = CHUNK / 32;

__device__ inline bool suppresses(float4 a, float4 b, const Head& head, float limit) {
  const float shared = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0) * fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0);
  const float iou = shared / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared);
  if (head.nms == NMS_IOU || head.nms == NMS_NONE || !(iou > limit)) return iou > limit;
  const float width = fmaxf(a.z, b.z) - fminf(a.x, b.x), height = fmaxf(a.w, b.w) - fminf(a.y, b.y);
  const float dx = ((a.x + a.z) - (b.x + b.z)) / 2, dy = ((a.y + a.w) - (b.y + b.w)) / 2;
  return iou - powf((dx * dx + dy * dy) / (width * width + height * height), head.nms_beta) > limit;
}

// How many keys lie in [floor, ceiling). Every thread gets the answer.
__device__ int count_between(const Key* keys, int total, Key floor, Key ceiling) {
  __shared__ int sums[WARPS];
  int count = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < total; i += CHUNK) count += keys[i] >= floor && keys[i] < ceiling;
  for (int distance = 16; distance; distance /= 2) count += __shfl_xor_sync(ALL_LANES, count, distance);
  __syncthreads();  // the last call's sums have been read
  sums[threadIdx.x / 32] = count;
  __syncthreads();
  count = 0;
  for (int warp = 0; warp < WARPS; ++warp) count += sums[warp];
  return count;
}

// A floor with CHUNK / 2 to CHUNK keys between it and `ceiling`, given that `low` has more. Unique keys ensure one.
__device__ Key find_floor(const Key* keys, int total, Key low, Key ceiling) {
  Key high = min(ceiling, make_key(INFINITY, 0));
  while (high - low > 1) {
    const Key middle = low + (high - low) / 2;
    const int count = count_between(keys, total, middle, ceiling);
    if (count >= CHUNK / 2 && count <= CHUNK) return middle;
    (count > CHUNK ? low : high) = middle;
  }
  return high;
}

// Puts the keys in [floor, ceiling) into `sorted`, largest first, and returns their number.
__device__ int sort_between(const Key* keys, int total, Key floor, Key ceiling, Key* sorted) {
  __shared__ Key gathered[CHUNK];
  __shared__ int count;
  __syncthreads();  // the last chunk has been read
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += CHUNK) {
    if (keys[i] >= floor && keys[i] < ceiling) gathered[atomicAdd(&count, 1)] = keys[i];
  }
  __syncthreads();
  if (threadIdx.x < count) {
    const Key own = gathered[threadIdx.x];
    int rank = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) rank += gathered[i] > own;
    sorted[rank] = own;
  }
  __syncthreads();
  return count;
}

// The first thread for which `alive` holds, or -1. Calls alternate `turn`, which saves a barrier in each.
__device__ int first_alive(bool alive, int turn) {
  __shared__ uint32_t masks[2][WARPS];
  const int lane = threadIdx.x % 32;
  const uint32_t own_mask = __ballot_sync(ALL_LANES, alive);
  if (lane == 0) masks[turn][threadIdx.x / 32] = own_mask;
  __syncthreads();
  const uint32_t mask = lane < WARPS ? masks[turn][lane] : 0;
  const int warp = __ffs(__ballot_sync(ALL_LANES, mask != 0)) - 1;
  return warp < 0 ? -1 : warp * 32 + __ffs(__shfl_sync(ALL_LANES, mask, warp)) - 1;
}

// One block for each frame, one thread for each candidate of a chunk. `results` and `table` are host memory.
// WITH_TASK, each kept box also gets a row of `table`: its xywhr in the view if it is oriented, or else its extras.
template <bool WITH_TASK>
__device__ __forceinline__ void select_boxes(const Head* head_params, const SelectionParams* selection_params,
                                             const int* class_ids, const FrameParams* frames, const float4* boxes,
                                             const Key* keys, Counts* counts, const StageClock* clock, Result* results,
                                             const Task& task, Kept* for_masks, float* table) {
  __shared__ Key sorted[CHUNK];
  __shared__ float4 chunk_box[CHUNK], kept_box[MAX_DETECTIONS];
  __shared__ int chunk_class[CHUNK], kept_class[MAX_DETECTIONS], kept_row[WITH_TASK ? MAX_DETECTIONS : 1];
  __shared__ float kept_score[MAX_DETECTIONS];

  const int frame = blockIdx.x, self = threadIdx.x;
  const Head head = *head_params;
  const SelectionParams selection = selection_params[frame];
  const Counts counted = counts[frame];
  const int total = counted.candidates, allowed = min(total, head.max_candidates);
  class_ids += frame * head.channels;
  boxes += size_t(frame) * head.rows;
  keys += size_t(frame) * head.rows * head.channels;

  int kept = 0;
  Key ceiling = ~Key(0);
  for (int seen = 0; seen < allowed && kept < selection.max_detections;) {
    const Key lowest = make_key(fabsf(selection.threshold), ~0u);
    const Key floor = total - seen <= CHUNK ? lowest : find_floor(keys, total, lowest, ceiling);
    const int count = min(sort_between(keys, total, floor, ceiling, sorted), allowed - seen);
    if (count == 0) break;
    ceiling = floor;
    seen += count;

    bool alive = self < count;
    float4 box = {};
    int class_id = -1;
    if (alive) {
      const uint32_t index = index_of(sorted[self]);
      chunk_box[self] = box = boxes[index / head.channels];
      chunk_class[self] = class_id = class_ids[index % head.channels];
    }
    const auto row_of = [&](int candidate) { return WITH_TASK ? int(index_of(sorted[candidate]) / head.channels) : 0; };
    const auto angle_of = [&](int row) { return extras_of(task, frame, row)[0]; };
    const auto survives = [&](int other_class, const float4& other, int other_row) {
      const bool is_rival = selection.is_agnostic || (head.nms != NMS_NONE && other_class == class_id);
      if (WITH_TASK && task.is_oriented) {
        return !is_rival || !are_in_reach(other, box) ||
               !(oriented_iou(other, angle_of(other_row), box, angle_of(row_of(self))) > selection.nms_iou);
      }
      return !is_rival || !suppresses(other, box, head, selection.nms_iou);
    };
    for (int i = 0; alive && i < kept; ++i) alive = survives(kept_class[i], kept_box[i], WITH_TASK ? kept_row[i] : 0);

    for (; kept < selection.max_detections; ++kept) {
      const int best = first_alive(alive, kept & 1);
      if (best < 0) break;
      if (self == best) {
        kept_box[kept] = box;
        kept_class[kept] = class_id;
        kept_score[kept] = score_of(sorted[self]);
        if (WITH_TASK) kept_row[kept] = row_of(self);
      }
      alive = alive && self != best && survives(chunk_class[best], chunk_box[best], row_of(best));
    }
  }
  __syncthreads();

  const FrameParams source = frames[frame];
  Result& result = results[frame];
  const bool is_oriented = WITH_TASK && task.is_oriented;
  for (int i = self; !is_oriented && i < 4 * kept; i += CHUNK) {
    const float edge = reinterpret_cast<const float*>(kept_box)[i];
    const float pixels = i % 2 ? (edge - source.top) * source.scale_y : (edge - source.left) * source.scale_x;
    const float inside = clamp(pixels, 0, i % 2 ? source.view_height : source.view_width);
    result.xyxy[i / 4][i % 4] = inside;
    if (WITH_TASK) for_masks[frame].xyxy[i / 4][i % 4] = inside;
  }
  for (int i = self; i < kept; i += CHUNK) {
    result.score[i] = kept_score[i];
    result.class_id[i] = kept_class[i];
    if (WITH_TASK) for_masks[frame].row[i] = kept_row[i];
  }
  if (is_oriented) {
    for (int i = self; i < kept; i += CHUNK) {
      float* row = table + (size_t(frame) * MAX_DETECTIONS + i) * 5;
      oriented_to_view(kept_box[i], extras_of(task, frame, kept_row[i])[0], source, row, result.xyxy[i]);
    }
  } else if (WITH_TASK) {
    const int width = task.extra_count;
    for (int i = self; i < width * kept; i += CHUNK) {
      table[size_t(frame) * MAX_DETECTIONS * width + i] = extras_of(task, frame, kept_row[i / width])[i % width];
    }
  }
  if (self == 0) {
    result.count = kept;
    result.non_finite = counted.non_finite;
    result.clock = {clock->started, clock->preprocessed, clock->inferred, now_ns()};
    counts[frame] = {};
    if (WITH_TASK) {
      for_masks[frame].count = kept;
      for_masks[frame].non_finite = counted.non_finite;
    }
  }
}
