// cuBLAS's strided batched GEMM, which is also the quick way for float64 and complex types.
#include <tuple>

#include "../blas_form.h"

namespace opsmith {
namespace {

BlasForm form_of(const Problem& problem) {
  const Gemm gemm(problem);
  require(!is_integer(gemm.a.dtype), gemm.a.argument, " has dtype ", gemm.a.dtype,
          ", not a floating-point or complex one");
  require(gemm.out.alignment >= size_of(gemm.out.dtype), "out is aligned to only ", gemm.out.alignment,
          " bytes");
  vendor::open(vendor::Name::cublas);
  const bool updates_in_place = gemm.addend && problem.is_output_too(gemm.addend.argument);
  const bool has_epilogue =
      (gemm.addend && !updates_in_place) || gemm.residual || gemm.activation != Activation::none;
  const bool writable = has_aligned_rows(gemm.out, 1) || has_aligned_rows(gemm.out.transposed(), 1);
  return {gemm, has_epilogue || !writable};
}

class CublasGemm : public Plan {
 public:
  // cuBLASLt runs the same kernels with less work on the host, so it wins ties by rank.
  static void offer(const Problem& problem, Offers& offers) {
    offers.add({}, form_of(problem).cost(problem));
  }

  CublasGemm(const Problem& problem, Planner& planner)
      : form_(form_of(problem)), workspace_(planner.reserve(BlasForm::workspace_bytes(problem.gpu()))) {
    form_.reserve(planner);
    vendor::cublas(planner.context(), {});  // creating the handle allocates, which `run` must not
  }

  void run(const Context& context, const Call& call) const override {
    using vendor::cuda_type;
    const auto& [a, b, out] = std::tie(form_.a, form_.b, form_.out);
    const GemmCall g = form_.before(context, call);
    const BlasScalar alpha(g.alpha, form_.scalar_dtype());
    const BlasScalar beta(g.addend.data ? g.beta : Scalar{}, form_.scalar_dtype());
    OPSMITH_CUBLAS(cublasGemmStridedBatchedEx_64, vendor::cublas(context, workspace_), a.operation,
                   b.operation, g.m, g.n, g.k, alpha.address(), g.a.data, cuda_type(a.dtype), a.leading,
                   a.batch_stride, g.b.data, cuda_type(b.dtype), b.leading, b.batch_stride, beta.address(),
                   g.out.data, cuda_type(out.dtype), out.leading, out.batch_stride, g.batches,
                   form_.compute_type(), CUBLAS_GEMM_DEFAULT);
    form_.after(context, call);
  }

 private:
  BlasForm form_;
  Scratch workspace_;
};

const KernelOf<CublasGemm> kernel({.name = "cublas", .operators = kPlainGemms, .rank = 4});

}  // namespace
}  // namespace opsmith
