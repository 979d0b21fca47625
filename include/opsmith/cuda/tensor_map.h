#pragma once

#include "opsmith/device/gemm_call.h"
#include "opsmith/device/tensor_map.h"

namespace opsmith::device {

/// A batch of row-major matrices, and the box of one that a single copy moves.
struct TensorMapShape {
  int64_t rows;
  int64_t columns;
  int64_t leading;  ///< in elements; it and the batch strides are multiples of 16 bytes
  BatchIndex batches;
  int box_rows;
  int box_bytes;  ///< of a row: 32, 64 or 128, which is also the width of its swizzle, or more for none
  bool round_to_tf32 = false;
};

/// Coordinates are (column, row, inner batch, outer batch), where a batch dimension of stride 0 takes only 0.
/// Reads beyond the edges give zeros, and writes there are dropped.
TensorMap make_tensor_map(const MatrixView& matrix, const TensorMapShape& shape);

}  // namespace opsmith::device
