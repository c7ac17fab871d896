// The exact overlap of oriented boxes. Twin of perception/oriented.py, which explains the method.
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
