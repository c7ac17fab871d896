// Reads a map at a view's pixels, for masks.cu, semantic.cu and depth.cu. Their twin is backends/cpu/maps.py.
//
// A graph's grid cannot follow the size of a frame, so each thread takes as many pixels as it must. blockIdx.y is
// the frame. All three kernels have the same arguments, and finish.cu follows each.
#pragma once

#include "values.cuh"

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

  __device__ Bilinear(const View& map, const Canvas& canvas, int pixel)
      : x(cells_around(canvas.across, pixel % canvas.width)),
        y(cells_around(canvas.down, pixel / canvas.width)),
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
