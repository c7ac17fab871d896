// From the engine's outputs to each frame's boxes: `decode`, and then `nms` or `task_nms`.
// Their twin is backends/cpu.py.
#include "structs.cuh"

// From raw outputs to candidates, as models/head.py describes.

__device__ inline float activate(int activation, float value) {
  switch (activation) {
    case ACTIVATION_SIGMOID: return 1.0f / (1.0f + expf(-value));
    case ACTIVATION_EXP: return expf(value);
    case ACTIVATION_SQUARE: return value * value;
    default: return value;
  }
}

__device__ inline float4 decode_box(const Head& head, const Values& t, const float* prior) {
  if (head.corners) {
    return {prior[0] + prior[2] * t[0], prior[1] + prior[3] * t[1], prior[0] + prior[2] * t[2],
            prior[1] + prior[3] * t[3]};
  }
  const float x = prior[0] + prior[2] * activate(head.centre_activation, t[0]);
  const float y = prior[1] + prior[3] * activate(head.centre_activation, t[1]);
  const float half_width = prior[4] * activate(head.size_activation, head.size_gain * t[2]) / 2;
  const float half_height = prior[5] * activate(head.size_activation, head.size_gain * t[3]) / 2;
  return {x - half_width, y - half_height, x + half_width, y + half_height};
}

// One thread for each row; blockIdx.y is the frame. `keys` has room for every row and channel, so it cannot overflow.
extern "C" __global__ void decode(const Head* __restrict__ head_params, const SelectionParams* __restrict__ selection,
                                  const int* __restrict__ class_ids, float4* boxes, Key* keys, Counts* counts,
                                  StageClock* clock) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x, frame = blockIdx.y;
  if (row == 0 && frame == 0) clock->inferred = now_ns();
  const Head head = *head_params;
  if (row >= head.rows) return;
  const Level* level = head.levels;
  while (row >= level->end_row) ++level;
  const int anchor = (row - level->first_row) / level->cells, cell = (row - level->first_row) % level->cells;
  const float threshold = selection[frame].threshold;
  class_ids += frame * head.channels;
  const auto drop = [&] { atomicAdd(&counts[frame].non_finite, 1); };

  float objectness = 1;
  if (level->objectness.data) {
    const float raw = Values(level->objectness, frame, anchor, cell)[0];
    if (!isfinite(raw)) return drop();
    objectness = activate(head.objectness_activation, raw);
    if (objectness < threshold) return;
  }

  int first_channel = 0, score_count = head.channels;
  if (level->class_index.data) {
    const float channel = Values(level->class_index, frame, anchor, cell)[0];
    if (!(channel >= 0 && channel < head.channels)) return drop();
    first_channel = int(channel);
    score_count = 1;
  }

  const Values raw(level->scores, frame, anchor, cell);
  const float peak = raw.view.is_half ? raw.peak<__half>(score_count) : raw.peak<float>(score_count);
  if (isnan(peak)) return drop();

  const bool softmax = head.score_activation == ACTIVATION_SOFTMAX;
  float total = 0;
  if (softmax) {
    for (int i = 0; i < score_count; ++i) total += expf(raw[i] - peak);
  }
  const auto score = [&](float value) {
    return objectness * (softmax ? expf(value - peak) / total : activate(head.score_activation, value));
  };
  if (score(peak) < threshold) return;
  // Most channels lie far below the threshold, and are spared their exponential. The margin covers rounding.
  const float needed = 0.99f * threshold / objectness;
  const float hopeless = head.score_activation == ACTIVATION_SIGMOID ? logf(needed / (1 - needed)) : -INFINITY;

  // 32 channels at a time, so that a crowded row takes a few atomic steps and not one for each class.
  bool box_written = false;
  for (int base = 0; base < score_count; base += 32) {
    uint32_t passing = 0;
#pragma unroll 8
    for (int i = base; i < min(base + 32, score_count); ++i) {
      if (raw[i] < hopeless) continue;
      const float value = score(raw[i]);
      passing |= uint32_t(value >= threshold && value > 0 && class_ids[first_channel + i] >= 0) << (i - base);
    }
    if (!passing) continue;
    if (!box_written) {
      const float4 box = decode_box(head, Values(level->boxes, frame, anchor, cell), head.priors + 6 * row);
      if (!(isfinite(box.x) && isfinite(box.y) && isfinite(box.z) && isfinite(box.w))) return drop();
      boxes[size_t(frame) * head.rows + row] = {box.x, box.y, fmaxf(box.x, box.z), fmaxf(box.y, box.w)};
      box_written = true;
    }
    Key* slot = keys + size_t(frame) * head.rows * head.channels + atomicAdd(&counts[frame].candidates, __popc(passing));
    for (; passing; passing &= passing - 1) {
      const int i = base + __ffs(passing) - 1;
      *slot++ = make_key(score(raw[i]), uint32_t(row) * head.channels + first_channel + i);
    }
  }
}

// The exact overlap of oriented boxes, and their bounds. Twin of perception/matching.py, which explains the method.

// The integral of x dy along an edge that is pressed into a box around the origin, of half sides `reach`.
__device__ inline float pressed_integral(float2 from, float2 to, float2 reach) {
  const float y_in = clamp(from.y, -reach.y, reach.y), y_out = clamp(to.y, -reach.y, reach.y);
  if (y_in == y_out) return 0;
  const auto x_at = [&](float y) { return from.x + (to.x - from.x) * ((y - from.y) / (to.y - from.y)); };
  const float x_in = x_at(y_in), x_out = x_at(y_out);
  const float start = clamp(x_in, -reach.x, reach.x), end = clamp(x_out, -reach.x, reach.x);
  const float weighted = (start - x_in) * start + (end - start) * (start + end) / 2 + (x_out - end) * end;
  return (start == end ? start : weighted / (x_out - x_in)) * (y_out - y_in);
}

// Whether two boxes could touch at some angles. Most pairs cannot, and need neither their angles nor the rest.
__device__ inline bool are_in_reach(float4 a, float4 b) {
  const float twice_apart = hypotf((b.x + b.z) - (a.x + a.z), (b.y + b.w) - (a.y + a.w));
  return twice_apart < hypotf(a.z - a.x, a.w - a.y) + hypotf(b.z - b.x, b.w - b.y);
}

// The IoU of two boxes, each given by its corners before it is turned about its centre.
__device__ inline float oriented_iou(float4 a, float a_angle, float4 b, float b_angle) {
  const float2 a_reach = {(a.z - a.x) / 2, (a.w - a.y) / 2}, b_reach = {(b.z - b.x) / 2, (b.w - b.y) / 2};
  const float dx = (b.x + b.z) / 2 - (a.x + a.z) / 2, dy = (b.y + b.w) / 2 - (a.y + a.w) / 2;
  float sin, cos;
  sincosf(a_angle, &sin, &cos);
  const float2 centre = {dx * cos + dy * sin, dy * cos - dx * sin};
  sincosf(b_angle - a_angle, &sin, &cos);
  const auto corner = [&](float along, float across) {
    return float2{centre.x + (along * cos - across * sin), centre.y + (along * sin + across * cos)};
  };
  const float2 corners[4] = {corner(-b_reach.x, -b_reach.y), corner(b_reach.x, -b_reach.y),
                             corner(b_reach.x, b_reach.y), corner(-b_reach.x, b_reach.y)};
  float shared = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) shared += pressed_integral(corners[i], corners[(i + 1) % 4], a_reach);
  const float a_area = 4 * a_reach.x * a_reach.y, b_area = 4 * b_reach.x * b_reach.y;
  return shared > float(LEAST_SHARE) * a_area ? shared / (a_area + b_area - shared) : 0;
}

// Writes the xywhr and the clipped bounds, in the view's pixels, of a box in the network's input.
__device__ inline void oriented_to_view(float4 box, float angle, const FrameParams& source, float* xywhr, float* xyxy) {
  const float x = ((box.x + box.z) / 2 - source.left) * source.scale_x, width = (box.z - box.x) * source.scale_x;
  const float y = ((box.y + box.w) / 2 - source.top) * source.scale_y, height = (box.w - box.y) * source.scale_x;
  const double rest = fmod(angle + M_PI / 2, M_PI);
  const float radians = (rest < 0 ? rest + M_PI : rest) - M_PI / 2;
  double sin, cos;  // in floats they would differ from numpy's in the last bit
  sincos(double(radians), &sin, &cos);
  const float across = fabsf(width / 2 * float(cos)) + fabsf(height / 2 * float(sin));
  const float down = fabsf(height / 2 * float(cos)) + fabsf(width / 2 * float(sin));
  const float row[] = {x, y, width, height, radians}, edges[] = {x - across, y - down, x + across, y + down};
  for (int i = 0; i < 5; ++i) xywhr[i] = row[i];
  for (int i = 0; i < 4; ++i) xyxy[i] = clamp(edges[i], 0, i % 2 ? source.view_height : source.view_width);
}

// Greedy per-class NMS, and the way back to the view's pixels.
//
// Taking candidates by falling score and stopping at max_detections gives the same boxes as a full NMS.
// So only the best few hundred are sorted at a time, and a crowded frame costs little more than an empty one.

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

// NMS for a plain detector.

extern "C" __global__ void __launch_bounds__(CHUNK)
    nms(const Head* __restrict__ head, const SelectionParams* __restrict__ selection, const int* __restrict__ class_ids,
        const FrameParams* __restrict__ frames, const float4* __restrict__ boxes, const Key* __restrict__ keys,
        Counts* counts, const StageClock* clock, Result* results) {
  select_boxes<false>(head, selection, class_ids, frames, boxes, keys, counts, clock, results, {}, nullptr, nullptr);
}

// NMS for boxes with masks, keypoints or angles. It is a kernel of its own, so that plain detectors pay nothing.

extern "C" __global__ void __launch_bounds__(CHUNK)
    task_nms(const Head* __restrict__ head, const SelectionParams* __restrict__ selection,
             const int* __restrict__ class_ids, const FrameParams* __restrict__ frames,
             const float4* __restrict__ boxes, const Key* __restrict__ keys, Counts* counts, const StageClock* clock,
             Result* results, const Task* __restrict__ task, Kept* kept, float* table) {
  select_boxes<true>(head, selection, class_ids, frames, boxes, keys, counts, clock, results, *task, kept, table);
}
