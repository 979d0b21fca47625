#pragma once

#include "opsmith/text.h"

namespace opsmith {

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
constexpr int size_of(DType dtype) {
  constexpr int kSizes[kDTypeCount] = {8, 4, 2, 2, 1, 1, 1, 1, 4, 8, 1, 8, 16};
  return kSizes[static_cast<int>(dtype)];
}
constexpr bool is_floating(DType dtype) { return dtype <= DType::float8_e5m2; }
constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::int64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

/// PyTorch's name for the dtype, without "torch.".
const char* name_of(DType dtype);
/// The inverse of `name_of`. Throws WrongType for any other name.
DType dtype_named(const char* name);
void write(Text& text, DType dtype);

/// The least accuracy that a caller allows.
enum class Precision : uint8_t {
  highest,  ///< fp32 accumulation, and fp32 inputs keep fp32 accuracy
  tf32,     ///< fp32 inputs may be rounded to TF32
  fp16,     ///< that, and fp16 inputs may accumulate in fp16
};

}  // namespace opsmith
