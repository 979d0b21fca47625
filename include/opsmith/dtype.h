#pragma once

#include "opsmith/device/types.h"
#include "opsmith/text.h"

namespace opsmith {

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
