#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

/// A last pass over a product whose sums another kernel left in the workspace: it adds up the slices of K in
/// a fixed order, applies the whole epilogue, and writes the output in any layout.
class SplitKPass {
 public:
  SplitKPass() = default;
  SplitKPass(const Gemm& gemm, int splits);

  explicit operator bool() const { return splits_ > 0; }
  /// The sums: row-major with aligned rows, of the dtype that products accumulate in. The batch has two
  /// dimensions, the split and the flattened batch.
  const Matrix& partials() const { return partials_; }
  /// The bytes that the sums add in going out and coming back.
  double traffic() const { return 2.0 * static_cast<double>(bytes()); }

  void reserve(Planner& planner);
  /// The call as the first kernel must see it: with no epilogue, and with the sums as its output.
  GemmCall without_epilogue(const Context& context, const GemmCall& call) const;
  void run(const Context& context, const Gemm& gemm, const GemmCall& call) const;

 private:
  int64_t bytes() const {
    return splits_ ? splits_ * partials_.batch_strides[0] * size_of(partials_.dtype) : 0;
  }

  Matrix partials_;
  int splits_ = 0;
  Scratch scratch_;
};

}  // namespace opsmith
