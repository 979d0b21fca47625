#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

/// Runs a float32 product on the FFMA kernel if any int of `unsplittable` is nonzero, and otherwise does
/// nothing. It backs the tensor-core kernel for operands that can't be split.
void redo_in_float32(const Context& context, const GemmCall& call, Scratch a_unsplittable,
                     Scratch b_unsplittable);

}  // namespace opsmith
