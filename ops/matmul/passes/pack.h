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
    /// Splits float32 for 3xTF32. Each 32 values of a row (or column) become 32 high parts and 32 low parts,
    /// so the copy is twice as long.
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
  /// The same for two operands, in one launch. Their elements are of one size, and both are split or neither.
  void run_with(const Context& context, MatrixView& view, const Packing& other, MatrixView& other_view) const;

  /// After a split, each block of the pass has an int here. It is nonzero if 3xTF32 can't represent a value.
  Scratch unsplittable() const { return unsplittable_; }

 private:
  int64_t copy_bytes() const;
  TileCopy copy_for(const Context& context, MatrixView& view) const;

  Matrix matrix_;
  Matrix source_;  ///< transposed if need be, so that its rows are what is packed
  BatchIndex copies_{1, 1};
  bool by_rows_ = true;
  bool copied_ = false;
  bool split_ = false;
  Scratch copy_, unsplittable_;
};

/// The fallback of 3xTF32. It reruns the product on the FFMA kernel if any of the flags is nonzero.
void redo_in_float32(const Context& context, const GemmCall& call, Scratch a_unsplittable,
                     Scratch b_unsplittable);

}  // namespace opsmith
