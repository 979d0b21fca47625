// The Hopper GEMM for float32: TF32 where that is allowed, and otherwise three products of split operands.
#include "opsmith/cuda/hopper_plan.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {
    hopper_kernel<FloatMath, 64, 256>(),
    hopper_kernel<FloatMath, 64, 128>(),
    hopper_kernel<FloatMath, 64, 96>(),
    hopper_kernel<FloatMath, 64, 32>(),
};

void require_suited(const Problem& problem, const Gemm& gemm) {
  const DType dtype = gemm.a.dtype;
  require(dtype == DType::float32, gemm.a.argument, " has dtype ", dtype, ", not float32");
  if (gemm.precision == Precision::highest) {
    require(gemm.k >= 256, "K is ", gemm.k, ", and under 256 splitting is less accurate than float32 sums");
    require(!problem.is_output_too("c") && !problem.is_output_too("residual"),
            "it updates out in place, so it couldn't start again on operands that can't be split");
  }
}

const KernelOf<HopperPlanOf<kShapes, require_suited>> kernel({.name = "cute.hopper_fp32",
                                                              .operators = kPlainGemms});

}  // namespace
}  // namespace opsmith::device
