// The class of each pixel of a view in the first half of its canvas, and how likely that is in the second.
#include "maps.cuh"

struct Choice {
  float number;  // NaN if a value is not finite
  float likelihood;
};

// Class numbers are never interpolated, which would invent classes at each border.
__device__ inline Choice nearest_class(const Task& task, const Canvas& canvas, int pixel) {
  const float x = cell_of(canvas.across, pixel % canvas.width), y = cell_of(canvas.down, pixel / canvas.width);
  return {Values(task.map, blockIdx.y, int(y + 0.5f), int(x + 0.5f))[0], 0};
}

// The softmax's sum is kept relative to the best value so far, so one pass is enough.
__device__ inline Choice best_class(const Task& task, const Canvas& canvas, int pixel) {
  const Bilinear values(task.map, canvas, pixel);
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
extern "C" __global__ void semantic(const Task* __restrict__ task_params, const Canvas* __restrict__ canvases,
                                    const int* __restrict__ class_ids, Kept* kept, StageClock* clock) {
  if (thread_number() == 0 && blockIdx.y == 0) clock->inferred = now_ns();
  const Task task = *task_params;
  const Canvas canvas = canvases[blockIdx.y];
  const int pixels = canvas.width * canvas.height;
  class_ids += blockIdx.y * task.class_count;
  uint32_t* words = static_cast<uint32_t*>(canvas.data);
  int non_finite = 0;
  for (int word = thread_number(); 4 * word < pixels; word += thread_count()) {
    uint32_t classes = 0, confidences = 0;
    for (int pixel = 4 * word; pixel < min(4 * word + 4, pixels); ++pixel) {
      const Choice choice =
          task.meaning == MEANING_CLASSES ? nearest_class(task, canvas, pixel) : best_class(task, canvas, pixel);
      const int class_id = choice.number >= 0 && choice.number < task.class_count ? class_ids[int(choice.number)] : -1;
      classes |= uint32_t(class_id < 0 ? NO_CLASS : class_id) << pixel % 4 * 8;
      confidences |= uint32_t(class_id < 0 ? 0 : rintf(255 * clamp(choice.likelihood, 0, 1))) << pixel % 4 * 8;
      non_finite += !isfinite(choice.number);
    }
    words[word] = classes;
    if (task.meaning != MEANING_CLASSES) words[canvas.bytes / 8 + word] = confidences;
  }
  if (non_finite) atomicAdd(&kept[blockIdx.y].non_finite, non_finite);
}
