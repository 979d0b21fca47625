// The one form to which every operator of the matmul family is lowered, so that a kernel serves them all.
#pragma once

#include "opsmith/activation.h"
#include "opsmith/device/gemm_call.h"
#include "opsmith/element.h"
#include "opsmith/kernel.h"

namespace opsmith {

/// One of a call's tensors, seen as a batch of matrices. Broadcast dimensions have stride 0.
struct Matrix {
  const char* argument = nullptr;  ///< the parameter's name; null if the operand is absent
  DType dtype = DType::float32;
  int alignment = kMaxAlignment;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  Dims batch_strides;

  explicit operator bool() const { return argument != nullptr; }
  Matrix transposed() const;

  /// Whether each row is contiguous, and rows don't overlap.
  bool row_major() const;
  bool column_major() const { return transposed().row_major(); }
  /// A row-major matrix's row stride. A single row gets one that suits any kernel.
  int64_t leading() const;
  /// For a row-major matrix, the largest power of two, up to 16, that divides each row's address.
  int row_alignment() const;
  /// The stride of a batch that has at most one dimension.
  int64_t batch_stride() const { return batch_strides.size() ? batch_strides[-1] : 0; }
};

/// out = activation(alpha · scale_a · scale_b · (a @ b) + beta · addend) · (a @ up) + residual,
/// for each matrix of a batch, with absent operands left out.
struct Gemm {
  /// Merges batch dimensions where the strides allow, and folds them into `m` where `b` is shared.
  explicit Gemm(const Problem& problem);

  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 0;                                   ///< 0 too if alpha is, since `a` and `b` then aren't read
  Dims batch;                                      ///< what is left of the batch dimensions
  Matrix a;                                        ///< m × k
  Matrix b, up;                                    ///< k × n
  Matrix scale_a, scale_b, addend, residual, out;  ///< m × n; a bias is a broadcast addend
  Activation activation = Activation::none;
  Precision precision = Precision::highest;
  bool unit_alpha = true;
  bool unit_beta = true;
  bool swapped = false;  ///< whether this is the transposed form of the call

  int64_t batches() const { return batch.product(); }
  /// Whether the output is just a @ b.
  bool bare() const {
    return unit_alpha && !scale_a && !addend && !up && !residual && activation == Activation::none;
  }
  /// The same work as outᵀ = bᵀ @ aᵀ. A gated product has no such form.
  Gemm transposed() const;
  /// Tells `explain` of the folding, broadcasting and swapping.
  void explain(Planner& planner) const;

  /// A GemmCall holds the last two batch dimensions; any before them make more than one slice.
  int64_t slices() const { return batch.drop_last(2).product(); }
  GemmCall bind(const Call& call, int64_t slice = 0) const;

 private:
  void merge_batch();
  void fold_batch_into_rows();

  int64_t folded_ = 1;
};

/// The operators whose product needs no scale and no gate.
inline constexpr const char* kPlainGemms = "matmul addmm linear";
inline constexpr const char* kAllGemms = "matmul addmm linear gated_linear scaled_matmul";

}  // namespace opsmith
