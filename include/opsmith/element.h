// Dispatch from a DType to its C++ type.
#pragma once

#include "opsmith/device/element.h"
#include "opsmith/view.h"

namespace opsmith {

/// Calls `function` with a `std::type_identity` of the dtype's C++ type.
template <class Function>
void visit(DType dtype, Function&& function) {
  using std::type_identity;
  // clang-format off
  switch (dtype) {
    case DType::float64:       return function(type_identity<double>{});
    case DType::float32:       return function(type_identity<float>{});
    case DType::float16:       return function(type_identity<__half>{});
    case DType::bfloat16:      return function(type_identity<__nv_bfloat16>{});
    case DType::float8_e4m3fn: return function(type_identity<__nv_fp8_e4m3>{});
    case DType::float8_e5m2:   return function(type_identity<__nv_fp8_e5m2>{});
    case DType::int8:          return function(type_identity<int8_t>{});
    case DType::uint8:         return function(type_identity<uint8_t>{});
    case DType::int32:         return function(type_identity<int32_t>{});
    case DType::int64:         return function(type_identity<int64_t>{});
    case DType::boolean:       return function(type_identity<bool>{});
    case DType::complex64:     return function(type_identity<Complex<float>>{});
    case DType::complex128:    return function(type_identity<Complex<double>>{});
  }
  // clang-format on
}

/// Calls `function` with a `std::type_identity` of the type of float64, float32, float16 or bfloat16.
template <class Function>
void visit_real(DType dtype, Function&& function) {
  if (dtype == DType::float64) return function(std::type_identity<double>{});
  if (dtype == DType::float32) return function(std::type_identity<float>{});
  if (dtype == DType::float16) return function(std::type_identity<__half>{});
  function(std::type_identity<__nv_bfloat16>{});
}

/// Returns `function(__half{})` for float16, and `function(__nv_bfloat16{})` for bfloat16.
template <class Function>
auto visit_half(DType dtype, Function&& function) {
  return dtype == DType::float16 ? function(__half{}) : function(__nv_bfloat16{});
}

}  // namespace opsmith
