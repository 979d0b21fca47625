#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

struct TileCopy;

/// Whether a matrix is better read by rows than by columns. A vector can be read either way.
inline bool prefers_rows(const Matrix& x) {
  return x.row_major() && (!x.column_major() || x.row_alignment() >= x.transposed().row_alignment());
}

/// Whether rows are contiguous, start on multiples of `alignment` bytes, and come at increasing addresses.
bool has_aligned_rows(const Matrix& x, int alignment = kMaxAlignment);

/// Gives a kernel an operand in a layout that it can read: the caller's tensor if that will do, and
/// otherwise a copy in the workspace with contiguous, aligned rows or columns.
class Packing {
 public:
  enum class Need : uint8_t {
    either,  ///< rows or columns
    rows,
    columns,
  };
  struct Rule {
    Need need = Need::either;
    int alignment = kMaxAlignment;
    /// The copy is for a SplitFloatPass to write, and is twice as long.
    bool split = false;
    /// For a kernel that reads `alignment` bytes at a time even at a row's end, where the tensor may end too.
    bool whole_chunks = false;
  };

  Packing() = default;
  Packing(const Matrix& operand, const Dims& batch, Rule rule);

  /// What the kernel will read.
  const Matrix& matrix() const { return matrix_; }
  bool by_rows() const { return by_rows_; }
  /// The bytes read and written to make the copy; 0 if there is none.
  double traffic() const;

  /// Reserves the copy's workspace.
  void reserve(Planner& planner);
  /// Makes the copy, if there is one, and points `view` at it.
  void run(const Context& context, MatrixView& view) const;
  /// The same for two operands, in one launch. Their elements are of one size.
  void run_with(const Context& context, MatrixView& view, const Packing& other, MatrixView& other_view) const;
  /// Describes the copy without making it, and points `view` at it.
  TileCopy copy_for(const Context& context, MatrixView& view) const;

 private:
  int64_t copy_bytes() const;

  Matrix matrix_;
  Matrix source_;  ///< transposed if need be, so that its rows are what is packed
  BatchIndex copies_{1, 1};
  bool by_rows_ = true;
  bool copied_ = false;
  bool split_ = false;
  Scratch copy_;
};

}  // namespace opsmith
