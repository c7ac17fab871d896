// The exact overlap of oriented boxes, and their bounds. Twin of perception/oriented.py, which explains the method.
#pragma once

#include "structs.cuh"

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
