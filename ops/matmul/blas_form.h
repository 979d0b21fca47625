#pragma once

#include "../common/pack.h"
#include "opsmith/vendor/cublas.h"
#include "passes/split_k.h"

namespace opsmith {

/// Alpha or beta, in the dtype that BLAS reads it as.
class BlasScalar {
 public:
  BlasScalar(Scalar value, DType dtype);
  const void* address() const { return bytes_; }

 private:
  alignas(16) unsigned char bytes_[16] = {};
};

/// A Gemm as BLAS wants it. BLAS writes columns, so where the output has rows it computes outᵀ = bᵀ @ aᵀ.
struct BlasForm {
  /// One operand as BLAS stores it: column-major, and perhaps to be transposed.
  struct Operand {
    cublasOperation_t operation;
    int64_t rows;
    int64_t columns;
    int64_t leading;
    int64_t batch_stride;
    int alignment;
    DType dtype;
  };

  /// With `finishes`, BLAS computes only the product, and a second pass applies the epilogue.
  BlasForm(const Gemm& product, bool finishes);

  static Operand stored(const Matrix& x, bool by_rows);

  /// The dtype of alpha and beta.
  DType scalar_dtype() const;
  cublasComputeType_t compute_type() const;

  /// What NVIDIA advises that its libraries be allowed.
  static int64_t workspace_bytes(const Gpu& gpu) { return gpu.capability >= 90 ? 32 << 20 : 4 << 20; }

  void reserve(Planner& planner);
  /// Copies the operands that need it. The result is what BLAS is to be called with.
  GemmCall before(const Context& context, const Call& call) const;
  void after(const Context& context, const Call& call) const;
  Cost cost(const Problem& problem) const;

  Gemm given;
  Gemm gemm;  ///< whose output is column-major
  SplitKPass second_pass;
  Packing a_packing, b_packing;
  Operand a, b, out;
};

}  // namespace opsmith
