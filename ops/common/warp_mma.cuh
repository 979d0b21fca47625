// A warp's tile of `mma.sync` accumulators, for half types and for float32 at either precision.
#pragma once

#include "opsmith/device/mma_sync.cuh"
#include "registers.cuh"

namespace opsmith {

/// The largest values are cut, since they would round to infinity.
__device__ inline uint32_t nearest_tf32(uint32_t bits) {
  return (fabsf(__uint_as_float(bits)) < 0x1p127f ? bits + 0x1000 : bits) & 0xffffe000;
}

/// The tile is 16·kM × 8·kN. With `kSplit`, three TF32 products stand for one of float32.
template <class T, int kM, int kN, bool kSplit = false>
class WarpMma {
 public:
  using A = uint32_t[kM][4];
  using B = uint32_t[kN][2];

  __device__ void add(const A& a, const B& b) {
    Parts<2> right[kN];
#pragma unroll
    for (int j = 0; j < kN; ++j) right[j] = Parts<2>(b[j]);
#pragma unroll
    for (int i = 0; i < kM; ++i) {
      const Parts<4> left(a[i]);
#pragma unroll
      for (int j = 0; j < kN; ++j) {
        const auto& [high, low] = right[j];
        if constexpr (kSplit) {
          // Tensor cores truncate as they accumulate, which only the small cross terms can afford.
          float partial[4] = {};
          device::mma_sync<T>(partial, left.high, high[0], high[1]);
          device::mma_sync<T>(cross_[i][j], left.low, high[0], high[1]);
          device::mma_sync<T>(cross_[i][j], left.high, low[0], low[1]);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums_[i][j][e] += partial[e];
        } else {
          device::mma_sync<T>(sums_[i][j], left.high, high[0], high[1]);
        }
      }
    }
  }

  /// Element `e` of an MMA's accumulators.
  __device__ float sum(int i, int j, int e) const {
    if constexpr (kSplit) {
      // An infinity's low part is NaN, but the high parts alone then give what float32 does.
      if (fabsf(cross_[i][j][e]) < INFINITY) return fmaf(cross_[i][j][e], 1 / kLowScale, sums_[i][j][e]);
    }
    return sums_[i][j][e];
  }

 private:
  /// It keeps the low parts of the smallest values from underflow. Any more would overflow the largest's.
  static constexpr float kLowScale = 0x1p10f;

  template <int kCount>
  struct Parts {
    Parts() = default;
    __device__ explicit Parts(const uint32_t (&bits)[kCount]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        high[i] = std::is_same_v<T, float> ? nearest_tf32(bits[i]) : bits[i];
        low[i] = __float_as_uint((__uint_as_float(bits[i]) - __uint_as_float(high[i])) * kLowScale);
      }
    }

    uint32_t high[kCount], low[kCount];
  };

  float sums_[kM][kN][4] = {};
  float cross_[kM][kN][4] = {};
};

}  // namespace opsmith
