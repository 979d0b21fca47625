#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

/// The fallback of 3xTF32. It reruns the product on the FFMA kernel if any of the flags is nonzero.
void redo_in_float32(const Context& context, const GemmCall& call, Scratch a_unsplittable,
                     Scratch b_unsplittable);

}  // namespace opsmith
