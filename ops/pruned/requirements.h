// What several kernels for pruned weights ask of a product.
#pragma once

#include "opsmith/gemm.h"

namespace opsmith::sparse {

/// Declines a product whose batch doesn't fold into the rows of one matrix, or that isn't summed in float32.
inline void require_one_matrix(const Gemm& gemm) {
  require(gemm.a.dtype != DType::float64, "it sums in float32, and x is float64");
  require(gemm.batches() == 1, "the batch dimensions ", gemm.batch, " don't fold into rows");
}

/// Declines an x that a GPU can't copy in whole, aligned chunks of 16 bytes for its tensor cores.
inline void require_chunks(const Gemm& gemm) {
  require(is_half(gemm.a.dtype), "tensor cores would round ", gemm.a.dtype);
  require_one_matrix(gemm);
  require(gemm.k > 0 && gemm.k % 8 == 0 && gemm.a.row_major() && gemm.a.row_alignment() >= 16,
          "the rows of x, of ", gemm.k, " elements, aren't whole, aligned 16-byte vectors");
}

}  // namespace opsmith::sparse
