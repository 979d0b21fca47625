#pragma once

#include <algorithm>

#include "opsmith/device/row_store.cuh"
#include "opsmith/gemm.h"

namespace opsmith::device {

/// The fastest RowStore that a product's output layout and epilogue allow.
template <int kWidth>
RowStore<kWidth> row_store_for(const Gemm& gemm) {
  const bool vectors = gemm.out.row_major() && gemm.n % kWidth == 0 &&
                       gemm.out.row_alignment() >= std::min(kWidth * size_of(gemm.out.dtype), kMaxAlignment);
  return {vectors, vectors && gemm.bare()};
}

}  // namespace opsmith::device
