// Exact conversions of two 8-bit values, in the low half of a word, to a pair of float16.
#pragma once

#include "opsmith/device/element.h"

namespace opsmith {

/// Gives 1/256 of each value, for a GPU that has no instruction for fp8.
OPSMITH_HOST_DEVICE constexpr uint32_t e4m3_as_small_halves(uint32_t pair) {
  const uint32_t spread = (pair & 0xff) << 8 | (pair & 0xff00) << 16;
  const uint32_t sizes = spread >> 1 & 0x3f803f80;
  const uint32_t nans = (sizes + 0x00800080) & 0x40004000;
  return sizes | nans | (spread & 0x80008000);
}

#ifdef __CUDACC__
template <class Pair>
__device__ Pair as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair&>(bits);
}
template <class Pair>
__device__ uint32_t bits_of(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline __half2 widen_e4m3(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
#else
  return as_pair<__half2>(e4m3_as_small_halves(pair)) * __float2half2_rn(256);
#endif
}

__device__ inline __half2 widen_e5m2(uint32_t pair) { return as_pair<__half2>(__byte_perm(pair, 0, 0x1404)); }

/// A byte in the low bits of 1024 counts in whole numbers, so this gives each value plus `kInt8Bias`.
inline constexpr float kInt8Bias = 1024 + 128;
__device__ inline __half2 widen_biased_int8(uint32_t pair) {
  return as_pair<__half2>(__byte_perm(pair, 0, 0x4140) ^ 0x64806480);
}
#endif

}  // namespace opsmith
