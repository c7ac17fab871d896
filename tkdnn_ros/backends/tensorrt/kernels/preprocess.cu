// From a frame's bytes to the network's input, or to an annotated image.
// Colour conversion and resizing give OpenCV's values, bit for bit.
#include "structs.cuh"

struct Bgr {
  int b, g, r;
};

__device__ inline int to_byte(int value) { return min(max(value, 0), 255); }

// In 20-bit fixed point.
__device__ inline Bgr from_yuv(const FrameParams& frame, int y, int u, int v) {
  const int luma = max(y - frame.black, 0) * frame.luma + (1 << 19);
  u -= 128;
  v -= 128;
  return {to_byte((luma + frame.blue_u * u) >> 20), to_byte((luma + frame.green_u * u + frame.green_v * v) >> 20),
          to_byte((luma + frame.red_v * v) >> 20)};
}

// The sample that lies `index` samples after `bytes`, in 8 bits.
__device__ inline int sample(const FrameParams& frame, const uint8_t* bytes, int index) {
  if (frame.sample_bytes == 1) return bytes[index];
  bytes += 2 * index;
  const int wide = bytes[!frame.big_endian] << 8 | bytes[frame.big_endian];
  return (min(wide << frame.unused_bits, 0xffff) + 128) / 257;
}

// Bilinear. The outermost pixels repeat their inner neighbours, so no read leaves the frame.
__device__ inline Bgr from_bayer(const FrameParams& frame, int x, int y) {
  x = min(max(x, 1), frame.width - 2);
  y = min(max(y, 1), frame.height - 2);
  const ptrdiff_t step = frame.step;
  const uint8_t* centre = frame.pixels + y * step + x * frame.sample_bytes;
  const auto site = [&](int right, int down) { return sample(frame, centre + down * step, right); };
  const int own = site(0, 0), across = site(-1, 0) + site(1, 0), along = site(0, -1) + site(0, 1);
  const bool red_column = (x & 1) == frame.offsets[0], red_row = (y & 1) == frame.offsets[1];
  if (red_column != red_row) {
    const int in_row = (across + 1) >> 1, in_column = (along + 1) >> 1;
    return red_row ? Bgr{in_column, own, in_row} : Bgr{in_row, own, in_column};
  }
  const int green = (across + along + 2) >> 2;
  const int diagonal = (site(-1, -1) + site(1, -1) + site(-1, 1) + site(1, 1) + 2) >> 2;
  return red_row ? Bgr{diagonal, green, own} : Bgr{own, green, diagonal};
}

__device__ inline Bgr read_pixel(const FrameParams& frame, int x, int y) {
  const ptrdiff_t step = frame.step;
  const uint8_t* row = frame.pixels + y * step;
  const uint8_t* pixel = row + x * frame.pixel_bytes;
  const int* at = frame.offsets;
  switch (frame.layout) {
    case LAYOUT_PACKED:
      return {sample(frame, pixel, at[0]), sample(frame, pixel, at[1]), sample(frame, pixel, at[2])};
    case LAYOUT_BAYER:
      return from_bayer(frame, x, y);
    case LAYOUT_YUV422: {
      const uint8_t* pair = row + (x >> 1) * 4;
      return from_yuv(frame, pixel[at[0]], pair[at[1]], pair[at[2]]);
    }
    default: {
      const uint8_t* plane = frame.pixels + frame.height * step;
      const uint8_t* chroma = frame.layout == LAYOUT_YUV420_PLANES ? plane + (y >> 1) * step + (x & ~1)
                                                                   : plane + 2 * (y * step + x);
      return from_yuv(frame, *pixel, chroma[at[1]], chroma[at[2]]);
    }
  }
}

// A GPU does not cache host memory, so each narrow load from it would be a transfer of its own. Here a warp fetches
// the part of its two rows that it reads into shared memory, in wide loads that lie side by side. The frame and the
// taps are then made to describe that copy. Every thread of the warp must call it.
__device__ inline void fetch_strips(FrameParams& frame, Tap& column, Tap& row) {
  extern __shared__ uint4 strips[];
  constexpr int WORD = sizeof(uint4), STRIP_WORDS = STRIP_BYTES / WORD;
  const bool is_padding = column.first < 0;
  int left = is_padding ? frame.width : min(column.first, column.second);
  int right = is_padding ? -1 : max(column.first, column.second);
  for (int distance = warpSize / 2; distance; distance /= 2) {
    left = min(left, __shfl_xor_sync(ALL_LANES, left, distance));
    right = max(right, __shfl_xor_sync(ALL_LANES, right, distance));
  }
  if (right < 0) return;
  left &= ~1;  // two pixels of YUV 4:2:2 share their chroma
  const int bytes = (min((right | 1) + 1, frame.width) - left) * frame.pixel_bytes;

  const uint8_t* copies[2];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const ptrdiff_t y = which ? row.second : row.first;
    const uint8_t* start = frame.pixels + y * frame.step + left * frame.pixel_bytes;
    const int slack = reinterpret_cast<uintptr_t>(start) % WORD;
    const uint4* words = reinterpret_cast<const uint4*>(start - slack);
    uint4* strip = strips + (2 * threadIdx.y + which) * STRIP_WORDS;
    for (int word = threadIdx.x; word * WORD < slack + bytes; word += warpSize) strip[word] = words[word];
    copies[which] = reinterpret_cast<const uint8_t*>(strip) + slack;
  }
  __syncwarp();
  frame.pixels = copies[0];
  frame.step = copies[1] - copies[0];
  row.first = 0;
  row.second = 1;
  if (is_padding) return;
  column.first -= left;
  column.second -= left;
}

__device__ inline int blend(int top_left, int top_right, int bottom_left, int bottom_right, Tap column, Tap row) {
  const int top = top_left * column.first_weight + top_right * column.second_weight;
  const int bottom = bottom_left * column.first_weight + bottom_right * column.second_weight;
  return (((row.first_weight * (top >> 4)) >> 16) + ((row.second_weight * (bottom >> 4)) >> 16) + 2) >> 2;
}

// The network's input, and how 8-bit values get there. `levels` maps each channel's values, and PAD_LEVEL, to the
// network's range.
struct Input {
  const float* levels;
  void* tensor;
  int width, height, channels, red_first, is_half;
};

// Writes pixel x, y of input blockIdx.z, from the four pixels of the frame that the taps name.
__device__ __forceinline__ void write_pixel(const Input& input, int x, int y, const FrameParams& frame, Tap column,
                                            Tap row) {
  int values[3] = {PAD_LEVEL, PAD_LEVEL, PAD_LEVEL};
  if (column.first >= 0 && row.first >= 0) {
    const auto read = [&](int across, int down) {
      return read_pixel(frame, frame.is_sideways ? down : across, frame.is_sideways ? across : down);
    };
    const Bgr p = read(column.first, row.first), q = read(column.second, row.first);
    const Bgr s = read(column.first, row.second), t = read(column.second, row.second);
    const int blue = blend(p.b, q.b, s.b, t.b, column, row), green = blend(p.g, q.g, s.g, t.g, column, row);
    const int red = blend(p.r, q.r, s.r, t.r, column, row);
    const int grey = (blue * 3735 + green * 19235 + red * 9798 + (1 << 14)) >> 15;
    values[0] = input.channels == 1 ? grey : input.red_first ? red : blue;
    values[1] = green;
    values[2] = input.red_first ? blue : red;
  }
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    if (channel == input.channels) break;
    const float value = __ldg(input.levels + channel * (PAD_LEVEL + 1) + values[channel]);
    const size_t index = (size_t(blockIdx.z * input.channels + channel) * input.height + y) * input.width + x;
    if (input.is_half) {
      static_cast<__half*>(input.tensor)[index] = __float2half(value);
    } else {
      static_cast<float*>(input.tensor)[index] = value;
    }
  }
}

// One thread for each input pixel, and one warp for each row of a block; blockIdx.z is the frame. Each frame has
// `width` column taps, then `height` row taps.
extern "C" __global__ void preprocess(const FrameParams* __restrict__ frames, const Tap* __restrict__ taps,
                                      StageClock* clock, const float* levels, void* tensor, int width, int height,
                                      int channels, int red_first, int is_half) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (y >= height) return;
  if (x == 0 && y == 0 && blockIdx.z == 0) clock->started = now_ns();

  FrameParams frame = frames[blockIdx.z];
  taps += blockIdx.z * (width + height);
  Tap column = taps[min(x, width - 1)], row = taps[width + y];
  if (frame.is_mapped && row.first >= 0) fetch_strips(frame, column, row);
  if (x >= width) return;

  write_pixel({levels, tensor, width, height, channels, red_first, is_half}, x, y, frame, column, row);
  if (threadIdx.x == 0 && threadIdx.y == 0) atomicMax(&clock->preprocessed, now_ns());
}

// The tap for one column or row of the input. Twin of `_taps_along` in upload.py, rounding for rounding.
__device__ inline Tap tap_of(const CropAxis& axis, int at, bool is_vertical) {
  at -= axis.start;
  if (at < 0 || at >= axis.size) return {-1, 0, 0, 0};
  const float centre = float((at + 0.5) * axis.scale - 0.5);
  const int first = int(floorf(centre));
  const bool is_on_edge = !is_vertical && (first < 0 || first >= axis.length - 1);
  const float fraction = is_on_edge ? 0.f : centre - first;
  const auto place = [&](int k) { return int16_t(axis.first + axis.direction * min(max(k, 0), axis.length - 1)); };
  const auto weight = [](float share) { return int16_t(rintf(share * UNIT_WEIGHT)); };
  return {place(first), place(first + 1), weight(1 - fraction), weight(fraction)};
}

// As `preprocess`, for the boxes of a second model. Each box has a size of its own, so the threads work out their
// own taps, which would cost the host more than all else that it does for a crop.
extern "C" __global__ void crop(const CropParams* __restrict__ crops, const float* levels, void* tensor, int width,
                                int height, int channels, int red_first, int is_half) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const CropParams own = crops[blockIdx.z];
  write_pixel({levels, tensor, width, height, channels, red_first, is_half}, x, y, own.frame,
              tap_of(own.across, x, false), tap_of(own.down, y, true));
}

// Whether a mark may cover some of the pixels that one warp has: those from `left` on, in row y.
__device__ inline bool is_near(const Mark& mark, int left, int y) {
  return y >= min(mark.y0, mark.y1) - mark.radius && y <= max(mark.y0, mark.y1) + mark.radius &&
         left + warpSize > min(mark.x0, mark.x1) - mark.radius && left <= max(mark.x0, mark.x1) + mark.radius;
}

// Twin of `Figure.paint` in drawing.py, but that all slanted edges are smooth.
__device__ inline Bgr paint(const Bgr& pixel, const Mark& mark, const uint8_t* shades, int x, int y) {
  if (mark.shades >= 0) {
    if (x < mark.x0 || x > mark.x1) return pixel;
    const int shade = shades[mark.shades + (y - mark.y0) * (mark.x1 - mark.x0 + 1) + x - mark.x0];
    return {(mark.blue * shade + 127) / 255, (mark.green * shade + 127) / 255, (mark.red * shade + 127) / 255};
  }
  const float across = mark.x1 - mark.x0, down = mark.y1 - mark.y0, right = x - mark.x0, below = y - mark.y0;
  const float along = __saturatef((right * across + below * down) / fmaxf(across * across + down * down, 1));
  const float share = __saturatef(mark.radius + 1 - hypotf(right - along * across, below - along * down));
  const auto mixed = [&](int under, int over) { return int(rintf(under + share * (over - under))); };
  return {mixed(pixel.b, mark.blue), mixed(pixel.g, mark.green), mixed(pixel.r, mark.red)};
}

// One thread for each pixel of the frame, and one warp for each row of a block. A warp's threads share out the marks to
// find the few that are near, so that hundreds of boxes cost little more than one.
extern "C" __global__ void annotate(const Annotation task) {
  const int left = blockIdx.x * blockDim.x, x = left + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (y >= task.frame.height) return;
  Bgr pixel = read_pixel(task.frame, min(x, task.frame.width - 1), y);
  for (int first = 0; first < task.count; first += warpSize) {
    const int own = first + threadIdx.x;
    uint32_t near = __ballot_sync(ALL_LANES, own < task.count && is_near(task.marks[own], left, y));
    for (; near; near &= near - 1) {
      pixel = paint(pixel, task.marks[first + __ffs(near) - 1], reinterpret_cast<const uint8_t*>(task.marks), x, y);
    }
  }
  if (x >= task.frame.width) return;
  uint8_t* target = task.canvas + 3 * (size_t(y) * task.frame.width + x);
  target[0] = pixel.b;
  target[1] = pixel.g;
  target[2] = pixel.r;
}
