// Finding a matrix's full blocks. A partly filled one is never taken: its zeros would turn an infinity or a
// NaN in x into a NaN in rows that don't refer to it.
#pragma once

#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {

inline constexpr int kBlockWidth = 16;

/// BSR that points into CSR: the entries of each row of a block are adjacent there, and in order.
struct FullBlocks {
  FullBlocks(const Indices& indptr, const Indices& indices, int height);

  int64_t entries() const { return std::ssize(starts) * kBlockWidth; }

  Indices offsets{0};  ///< where each row of blocks begins
  Indices columns;     ///< each block's first
  Indices starts;      ///< for each row of each block, the place of its first entry
};

}  // namespace opsmith::sparse
