// What the depthwise kernels share. In each, a thread takes one channel of a strip of columns and streams
// down its rows with the filter in registers, so that most instructions are FMAs and a warp reads consecutive
// channels.
#pragma once

#include "opsmith/cuda/launch.h"
#include "opsmith/element.h"
#include "staging.h"

#ifdef __CUDACC__
#include "ptx.cuh"
#endif

namespace opsmith::conv::depthwise {

inline constexpr int kThreads = 128;
inline constexpr int kMinTaps = 3;
inline constexpr int kMaxTaps = 7;
/// The columns that a thread takes: most networks' images are a multiple of this wide.
inline constexpr int kStrip = 7;

inline constexpr Needs kNeeds{.x = Format::channels_last,
                              .weight = Format::channels_first,
                              .y = Format::channels_last,
                              .fuses = Needs::Fuses::with_packed_residual};

/// How a block's threads are divided among channels and strips, and an image's rows into segments.
struct Tiling {
  Tiling(const Convolution& conv, const Config& config, int64_t rows, int64_t strips);

  int lanes;  ///< channels for each block; its other threads take further strips
  int channel_blocks;
  int64_t strip_blocks;  ///< for the whole batch
  int segment_rows;
  int segments;
};

void require_depthwise(const Convolution& conv);
/// Offers ways to split `rows` into segments, each of which reads `halo` extra rows.
void offer_segments(const Problem& problem, Offers& offers, int64_t rows, int64_t strips, int64_t halo);

/// Calls `function<T, taps, stride>()`.
template <int kTaps = kMinTaps, class Function>
void visit_variant(const Convolution& conv, Function&& function) {
  if constexpr (kTaps < kMaxTaps) {
    if (conv.width.taps != kTaps) return visit_variant<kTaps + 1>(conv, function);
  }
  visit(conv.dtype, [&]<class T>(std::type_identity<T>) {
    if constexpr (sizeof(T) == 2 || std::is_same_v<T, float>) {
      if (conv.width.stride == 1) return function.template operator()<T, kTaps, 1>();
      function.template operator()<T, kTaps, 2>();
    }
  });
}

#ifdef __CUDACC__
/// A bit for each of `kCount` columns from `first`, set if the column is in an image of that width.
template <int kCount>
__device__ uint32_t inside(int first, int width) {
  const int begin = min(max(-first, 0), kCount);
  const int end = min(max(width - first, 0), kCount);
  return ((1U << end) - 1) >> begin << begin;
}

/// The blocks that an SM should hold, if a thread keeps this many values in registers besides its indices.
constexpr int blocks_for(int values) { return 65536 / kThreads / round_up(values + 36, 8); }

/// One channel of a few neighbouring pixels, loaded a step before it is used.
template <class T, int kCount>
class Row {
 public:
  /// Reads the pixels that have their bit in `wanted`, and 0 for the others.
  __device__ void fetch(const T* pixel, int channels, uint32_t wanted) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits_[i] = load_if(wanted & 1U << i, advance(pixel, channels));
  }

  __device__ void widen(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, __half>) {
        asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}"
            : "=f"(values[i])
            : "r"(bits_[i]));
      } else {
        values[i] = __uint_as_float(bits_[i] << (32 - 8 * sizeof(T)));
      }
    }
  }

 private:
  uint32_t bits_[kCount];
};
#endif

}  // namespace opsmith::conv::depthwise
