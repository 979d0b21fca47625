// The C++ types of elements, and loads and stores whose dtype is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "opsmith/device/std.h"

namespace opsmith {

template <class T>
struct Complex {
  using Real = T;
  T real;
  T imag;

  OPSMITH_HOST_DEVICE Complex operator+(Complex other) const {
    return {real + other.real, imag + other.imag};
  }
  OPSMITH_HOST_DEVICE Complex operator*(Complex other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
};
template <class T>
inline constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;

/// The type in which T accumulates. Integers are unsigned, so that overflow wraps as in PyTorch.
template <class T>
using Accumulator =
    std::conditional_t<std::is_integral_v<T>, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>,
                       std::conditional_t<sizeof(T) <= 4, float, T>>;

/// Reads element `index` of an array whose dtype is known only at run time and accumulates as A.
template <class A>
OPSMITH_HOST_DEVICE inline A load_as(const void* data, DType dtype, int64_t index) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == DType::bfloat16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
    if (dtype == DType::float16) return __half2float(static_cast<const __half*>(data)[index]);
    if (dtype == DType::float8_e4m3fn)
      return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[index]);
    if (dtype == DType::float8_e5m2)
      return static_cast<float>(static_cast<const __nv_fp8_e5m2*>(data)[index]);
  } else if constexpr (std::is_same_v<A, uint32_t>) {
    if (dtype == DType::int8) return static_cast<A>(static_cast<const int8_t*>(data)[index]);
    if (dtype == DType::uint8) return static_cast<const uint8_t*>(data)[index];
  }
  return static_cast<const A*>(data)[index];
}

/// The inverse of `load_as`, rounding to nearest, for all but the fp8 types.
template <class A>
OPSMITH_HOST_DEVICE inline void store_as(void* data, DType dtype, int64_t index, A value) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == DType::bfloat16)
      return void(static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(value));
    if (dtype == DType::float16) return void(static_cast<__half*>(data)[index] = __float2half(value));
  } else if constexpr (std::is_same_v<A, uint32_t>) {
    if (dtype != DType::int32) return void(static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(value));
  }
  static_cast<A*>(data)[index] = value;
}

}  // namespace opsmith
