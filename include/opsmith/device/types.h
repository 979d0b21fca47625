// The types that host and device code share. Like the rest of this folder, it compiles under NVRTC.
#pragma once

#ifdef __CUDACC_RTC__
#include <cuda/std/cstdint>
using cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t, cuda::std::int8_t, cuda::std::uintptr_t;
using cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t, cuda::std::uint8_t;
#else
#include <cstdint>
#endif

#ifdef __CUDACC__
#define OPSMITH_HOST_DEVICE __host__ __device__
#else
#define OPSMITH_HOST_DEVICE
#endif

namespace opsmith {

OPSMITH_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OPSMITH_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class DType : uint8_t {
  float64,
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  int8,
  uint8,
  int32,
  int64,
  boolean,
  complex64,
  complex128,
};
inline constexpr int kDTypeCount = 13;

/// Bytes per element.
OPSMITH_HOST_DEVICE constexpr int size_of(DType dtype) {
  constexpr int kSizes[kDTypeCount] = {8, 4, 2, 2, 1, 1, 1, 1, 4, 8, 1, 8, 16};
  return kSizes[static_cast<int>(dtype)];
}
OPSMITH_HOST_DEVICE constexpr bool is_floating(DType dtype) { return dtype <= DType::float8_e5m2; }
OPSMITH_HOST_DEVICE constexpr bool is_half(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16;
}
OPSMITH_HOST_DEVICE constexpr bool is_fp8(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2;
}
OPSMITH_HOST_DEVICE constexpr bool is_integer(DType dtype) {
  return dtype >= DType::int8 && dtype <= DType::int64;
}
OPSMITH_HOST_DEVICE constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

/// A real or complex number.
struct Scalar {
  double real = 0;
  double imag = 0;
};

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh, silu, sigmoid };

}  // namespace opsmith
