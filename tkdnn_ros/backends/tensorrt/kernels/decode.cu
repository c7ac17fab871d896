// From raw outputs to candidates, as models/head.py describes. Twin of backends/cpu/decode.py.
#include "values.cuh"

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
