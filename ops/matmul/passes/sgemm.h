#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

/// Runs a float32 product on the FFMA kernel if any int of `misfits` is nonzero, and otherwise does nothing.
/// It backs the tensor-core kernel for operands that can't be split.
void redo_in_float32(const Context& context, const GemmCall& call, Scratch a_misfits, Scratch b_misfits);

}  // namespace opsmith
