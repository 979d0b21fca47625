// Code shared by the kernels for stems: half-precision convolutions of images with up to four channels.
// General kernels pad those channels to 8 or more. These fill the MMA's K with a filter's taps instead.
#pragma once

#include "opsmith/element.h"
#include "staging.h"

#ifdef __CUDACC__
#include "ptx.cuh"
#endif

namespace opsmith::conv::stem {

inline constexpr int kChannels = 4;  ///< of a pixel in shared memory, where the missing ones are 0
inline constexpr int kTile = 16;     ///< output pixels along each side of a block's tile
inline constexpr int kFilters = 64;  ///< output channels for each block

struct Side {
  int in, out, taps, stride, padding;

  /// The input positions under a tile.
  OPSMITH_HOST_DEVICE int reach() const { return (kTile - 1) * stride + taps; }
  OPSMITH_HOST_DEVICE int tiles() const { return (out + kTile - 1) / kTile; }
};

/// A tensor of 16-bit values whose last three dimensions 32 bits can index.
struct Images {
  uint16_t* data;
  int64_t outer_stride;
  int channel_stride, row_stride, column_stride;
};

/// A run of one of the kernels. y is packed and channels-last.
struct Stem {
  Stem(const Convolution& conv, const Addresses& at);

  Images x, weight;
  uint16_t* y;
  Side rows, columns;
  int batch, channels, filters;

  OPSMITH_HOST_DEVICE int tiles() const { return batch * rows.tiles() * columns.tiles(); }
};

Needs needs_of(const Convolution& conv);
void require_stem(const Convolution& conv);
/// Declines unless a block may have that much shared memory.
void require_shared(const Problem& problem, int64_t bytes);
Cost cost_of(const Problem& problem);

/// Allows a kernel full shared memory. It returns how many persistent blocks should share the tiles when
/// `groups` such sets of blocks run at once.
int blocks_for(const void* kernel, int threads, int shared_bytes, const Context& context, int tiles,
               int groups);

#ifdef __CUDACC__
/// A pixel's channels, or zeros if it isn't `inside`.
__device__ inline uint2 load_pixel(const uint16_t* pixel, int channel_stride, int channels, bool inside) {
  uint32_t bits[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    bits[c] = load_if(inside && c < channels, advance(pixel, channel_stride));
  return {__byte_perm(bits[0], bits[1], 0x5410), __byte_perm(bits[2], bits[3], 0x5410)};
}

struct Tile {
  __device__ Tile(const Stem& stem, int index)
      : image(index / stem.columns.tiles() / stem.rows.tiles()),
        top(index / stem.columns.tiles() % stem.rows.tiles() * kTile),
        left(index % stem.columns.tiles() * kTile) {}

  int64_t image;
  int top, left;
};

/// Has the block call `store(index, pixel)` for the input under a tile, numbered in rows of `pitch` pixels.
template <int kThreads, int kInFlight, class Store>
__device__ void load_input(const Stem& stem, Tile tile, int pitch, Store store) {
  const int count = stem.rows.reach() * pitch;
  const int top = tile.top * stem.rows.stride - stem.rows.padding;
  const int left = tile.left * stem.columns.stride - stem.columns.padding;
  const uint16_t* image = stem.x.data + tile.image * stem.x.outer_stride;
  const float per_pitch = 1.0F / pitch;  // exact enough for any tile that fits in shared memory
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    uint2 pixels[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kThreads;
      const int down = static_cast<int>((index + 0.5F) * per_pitch);
      const unsigned row = top + down;
      const unsigned column = left + index - down * pitch;
      const bool inside = index < count && row < stem.rows.in && column < stem.columns.in;
      const int offset = row * stem.x.row_stride + column * stem.x.column_stride;
      pixels[i] = load_pixel(image + offset, stem.x.channel_stride, stem.channels, inside);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) store(first + i * kThreads, pixels[i]);
    }
  }
}
#endif

}  // namespace opsmith::conv::stem
