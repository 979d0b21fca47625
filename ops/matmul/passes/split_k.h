#pragma once

#include "opsmith/gemm.h"

namespace opsmith {

/// The second pass of split-K. It reduces the partial results in a fixed order, applies the GEMM's epilogue,
/// and writes the output in any layout. With one split, it serves kernels that can't fuse the epilogue.
class SplitKPass {
 public:
  SplitKPass() = default;
  SplitKPass(const Gemm& gemm, int splits);

  explicit operator bool() const { return splits_ > 0; }
  /// The partial results: row-major with aligned rows, in the accumulator's dtype. Their batch dimensions are
  /// the split and the flattened batch.
  const Matrix& partials() const { return partials_; }
  /// The bytes moved to write the partial results and read them back.
  double traffic() const { return 2.0 * static_cast<double>(bytes()); }

  void reserve(Planner& planner);
  /// The call for the first kernel, which has no epilogue and writes the partial results.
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
