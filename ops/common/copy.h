// Copies between strided layouts on a GPU.
#pragma once

#include "opsmith/context.h"
#include "strided_indexer.h"

namespace opsmith {

/// A copy of a batch of matrices with any strides and alignment into matrices with contiguous rows. A
/// column-major source is transposed in shared memory, so that both sides are coalesced.
struct TileCopy {
  static constexpr int kTile = 64;

  const void* from = nullptr;
  void* to = nullptr;
  StridedIndexer<2> batch;  ///< over the destination and the source
  int64_t rows = 0, columns = 0;
  int64_t from_row_stride = 0, from_column_stride = 0, to_row_stride = 0;
};

/// Runs two copies in one launch. Elements have up to 8 bytes, and an empty copy is skipped.
void copy_tiles(const Context& context, int element_bytes, const TileCopy& first,
                const TileCopy& second = {});

/// Copies between two layouts of one shape and dtype, by vectors or by transposed tiles where they allow it.
class StridedCopy {
 public:
  StridedCopy() = default;
  StridedCopy(const Layout& from, const Layout& to);
  void run(const Context& context, const void* from, void* to) const;

 private:
  StridedIndexer<2> indexer_;
  int element_bytes_ = 0;
  int width_ = 1;       ///< elements in a vector
  TileCopy transpose_;  ///< empty unless the layouts' innermost dimensions differ
};

}  // namespace opsmith
