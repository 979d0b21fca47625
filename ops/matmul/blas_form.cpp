#include "blas_form.h"

#include <cstring>

#include "estimate.h"

namespace opsmith {
namespace {

/// BLAS takes any alignment, but its 8-bit kernels need aligned operands that are contiguous along K.
Packing::Rule rule_for(DType dtype, Packing::Need along_k) {
  if (size_of(dtype) == 1) return {.need = along_k, .whole_chunks = true};
  return {Packing::Need::either, size_of(dtype)};
}

}  // namespace

BlasScalar::BlasScalar(Scalar value, DType dtype) {
  const auto hold = [&](auto real, auto imag) {
    std::memcpy(bytes_, &real, sizeof real);
    std::memcpy(bytes_ + sizeof real, &imag, sizeof imag);
  };
  if (dtype == DType::int32) {
    hold(static_cast<int32_t>(static_cast<int64_t>(value.real)), 0);
  } else if (dtype == DType::float64 || dtype == DType::complex128) {
    hold(value.real, value.imag);
  } else {
    hold(static_cast<float>(value.real), static_cast<float>(value.imag));
  }
}

BlasForm::BlasForm(const Gemm& product, bool finishes)
    : given(product), gemm(finishes || prefers_rows(product.out) ? product.transposed() : product) {
  require(gemm.k > 0, "K is 0");
  require(gemm.batch.size() <= 1, "the batch dimensions ", gemm.batch, " don't merge into one");
  if (finishes) second_pass = SplitKPass(given, 1);
  a_packing = Packing(gemm.a, gemm.batch, rule_for(gemm.a.dtype, Packing::Need::rows));
  b_packing = Packing(gemm.b, gemm.batch, rule_for(gemm.b.dtype, Packing::Need::columns));
  a = stored(a_packing.matrix(), a_packing.by_rows());
  b = stored(b_packing.matrix(), b_packing.by_rows());
  out = stored(finishes ? second_pass.partials().transposed() : gemm.out, false);
  require(std::max({gemm.m, gemm.n, gemm.k, gemm.batches(), a.leading, b.leading, out.leading}) <= INT32_MAX,
          "a size or stride is over 2^31");
}

BlasForm::Operand BlasForm::stored(const Matrix& x, bool by_rows) {
  const Matrix lines = by_rows ? x : x.transposed();
  return {.operation = by_rows ? CUBLAS_OP_T : CUBLAS_OP_N,
          .rows = lines.columns,
          .columns = lines.rows,
          .leading = lines.leading(),
          .batch_stride = x.batch_stride(),
          .alignment = lines.row_alignment(),
          .dtype = x.dtype};
}

DType BlasForm::scalar_dtype() const {
  return a.dtype == DType::int8 ? DType::int32 : size_of(a.dtype) <= 4 ? DType::float32 : a.dtype;
}

cublasComputeType_t BlasForm::compute_type() const {
  if (a.dtype == DType::int8) return CUBLAS_COMPUTE_32I;
  if (a.dtype == DType::float64 || a.dtype == DType::complex128) return CUBLAS_COMPUTE_64F;
  const bool tf32 = a.dtype == DType::float32 && gemm.precision != Precision::highest;
  return tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

void BlasForm::reserve(Planner& planner) {
  if (size_of(a.dtype) < 4 || compute_type() == CUBLAS_COMPUTE_32F_FAST_TF32) planner.uses_tensor_cores();
  gemm.explain(planner);
  a_packing.reserve(planner);
  b_packing.reserve(planner);
  second_pass.reserve(planner);
}

GemmCall BlasForm::before(const Context& context, const Call& call) const {
  GemmCall bound = second_pass ? second_pass.without_epilogue(context, gemm.bind(call)) : gemm.bind(call);
  a_packing.run(context, bound.a);
  b_packing.run(context, bound.b);
  return bound;
}

void BlasForm::after(const Context& context, const Call& call) const {
  if (second_pass) second_pass.run(context, given, given.bind(call));
}

Cost BlasForm::cost(const Problem& problem) const {
  return estimate::vendor(problem, gemm, std::min({a.alignment, b.alignment, out.alignment}))
      .add_pass(a_packing.traffic())
      .add_pass(b_packing.traffic())
      .add_pass(second_pass.traffic());
}

}  // namespace opsmith
