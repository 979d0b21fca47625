// How a block brings a tile's pixels into shared memory.
#pragma once

#include "../../common/warp_mma.cuh"
#include "../ptx.cuh"
#include "opsmith/device/cp_async.cuh"
#include "opsmith/device/pdl.cuh"
#include "parameters.h"

namespace opsmith::conv::implicit {

template <class T>
__device__ T& at(char* shared, int offset) {
  return *reinterpret_cast<T*>(shared + offset);
}

/// The offset in the tensor from which the region's table counts.
__device__ inline int64_t origin_of(const Region& region, const Tiles& tiles, int tile) {
  return int64_t{tiles.image_groups.divmod(tile).remainder * region.steps[0]} * region.strides[0];
}

/// Fills the region's table for a tile.
__device__ inline void locate(const Region& region, const Tiles& tiles, int tile, char* shared) {
  const auto [place_in_image, image_group] = tiles.image_groups.divmod(tile);
  int origin[4];
  tiles.places.split(place_in_image, origin);
  origin[0] = image_group;
#pragma unroll
  for (int axis = 0; axis < 4; ++axis)
    origin[axis] = origin[axis] * region.steps[axis] + region.offsets[axis];
#pragma unroll 1
  for (int pixel = threadIdx.x; pixel < region.pixels; pixel += blockDim.x) {
    int place[4];
    region.box.split(pixel, place);
    bool inside = place[0] < min(region.box.sides[0].value(), region.sizes[0] - origin[0]);
    uint32_t offset = place[0] * static_cast<uint32_t>(region.strides[0]);
#pragma unroll
    for (int axis = 1; axis < 4; ++axis) {
      const uint32_t position = origin[axis] + place[axis];
      inside &= position < region.sizes[axis];
      offset += position * region.strides[axis];
    }
    at<int>(shared, region.table + 4 * pixel) = inside ? static_cast<int>(offset) : -1;
  }
}

/// A thread's share of a region's pixels and of each pixel's pieces.
struct Share {
  __device__ explicit Share(const Sharing& sharing) {
    if (sharing.by_warps) {
      const auto [warp, first] = sharing.pieces.divmod(threadIdx.x / 32);
      piece = first;
      pixel = 32 * warp + threadIdx.x % 32;
    } else {
      const auto [thread, first] = sharing.pieces.divmod(threadIdx.x);
      piece = first;
      pixel = thread;
    }
    if (pixel >= sharing.pixels) pixel = INT32_MAX;
  }

  int piece, pixel;
};

/// `pointer + elements`, in one instruction.
template <class T>
__device__ T* moved(T* pointer, int elements) {
  advance(pointer, elements);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// Calls `use(pixel, offset)` for a thread's pixels. It reads a few offsets at once, so that their waits
/// overlap.
template <int kTogether, class Use>
__device__ void for_each_pixel(const Region& region, const Sharing& sharing, int first, char* shared,
                               const Use& use) {
  const int last = region.pixels - 1;
#pragma unroll 1
  for (; first <= last; first += kTogether * sharing.pixels) {
    int offsets[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      offsets[i] = at<int>(shared, region.table + 4 * min(first + i * sharing.pixels, last));
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * sharing.pixels <= last) use(first + i * sharing.pixels, offsets[i]);
    }
  }
}

/// Reads the elements of a unit that are `stride` apart, and zeros past the first `count`.
template <class T, bool kIsWhole>
__device__ uint4 gather_unit(bool inside, const T* first, int stride, int count) {
  uint32_t bits[kUnitBytes / sizeof(T)];
#pragma unroll
  for (int i = 0; i < kUnitBytes / sizeof(T); ++i)
    bits[i] = load_if(inside && (kIsWhole || i < count), advance(first, stride));
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __byte_perm(bits[2 * i], bits[2 * i + 1], 0x5410);
  }
  return {bits[0], bits[1], bits[2], bits[3]};
}

/// Stages one unit of the thread's pixels, with the loads of a few pixels in flight together.
template <class T, bool kIsWhole>
__device__ void gather(const Region& region, const Slab& slab, int first_pixel, const T* from, int count,
                       char* shared, int to) {
  constexpr int kTogether = kIsWhole ? 3 : 2;
#pragma unroll 1
  for (int first = first_pixel; first < region.pixels; first += kTogether * slab.sharing.pixels) {
    uint4 units[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int pixel = first + i * slab.sharing.pixels;
      const int offset = pixel < region.pixels ? at<int>(shared, region.table + 4 * pixel) : -1;
      units[i] = gather_unit<T, kIsWhole>(offset >= 0, from + offset, region.channel_stride, count);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int pixel = first + i * slab.sharing.pixels;
      if (pixel < region.pixels) at<uint4>(shared, to + pixel * slab.pitch) = units[i];
    }
  }
}

/// Stages a slab that begins at `channel` of `group`, with zeros for whatever lies outside the tensor.
template <class T>
__device__ void stage(const Region& region, const Slab& slab, int64_t origin, int group, int channel,
                      char* shared, int to) {
  constexpr int kUnit = kUnitBytes / sizeof(T);
  const Share share(slab.sharing);
#pragma unroll 1
  for (int piece = share.piece; piece < slab.units(); piece += slab.sharing.pieces.value()) {
    const auto [in_slab, unit] = slab.group_units.divmod(piece);
    const int in_group = channel + unit * kUnit;
    const int first = (group + in_slab) * slab.group_channels + in_group;
    const int count = min(slab.group_channels - in_group, slab.all_channels - first);
    const T* from =
        static_cast<const T*>(region.data) + origin + (count > 0 ? first * region.channel_stride : 0);
    const int place = to + piece * kUnitBytes;
    if (slab.sharing.by_warps) {
      count >= kUnit ? gather<T, true>(region, slab, share.pixel, from, count, shared, place)
                     : gather<T, false>(region, slab, share.pixel, from, count, shared, place);
      continue;
    }
    for_each_pixel<4>(region, slab.sharing, share.pixel, shared, [&](int pixel, int offset) {
      device::cp_async_zfill<false>(shared + (place + pixel * slab.pitch), moved(from, max(offset, 0)),
                                    offset >= 0 && count > 0 ? kUnitBytes : 0);
    });
  }
}

}  // namespace opsmith::conv::implicit
