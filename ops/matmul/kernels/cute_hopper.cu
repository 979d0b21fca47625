// The Hopper GEMM for float16 and bfloat16.
#include "opsmith/cuda/hopper_plan.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {
    hopper_kernel<HalfMath, 64, 256>(),  hopper_kernel<HalfMath, 64, 192>(),
    hopper_kernel<HalfMath, 128, 128>(), hopper_kernel<HalfMath, 64, 128>(),
    hopper_kernel<HalfMath, 64, 96>(),   hopper_kernel<HalfMath, 64, 64>(),
    hopper_kernel<HalfMath, 64, 32>(),   hopper_kernel<HalfMath, 64, 16>(),
};

void require_suited(const Problem& /*problem*/, const Gemm& gemm) {
  const DType dtype = gemm.a.dtype;
  require(is_half(dtype), gemm.a.argument, " has dtype ", dtype, ", not float16 or bfloat16");
}

const KernelOf<HopperPlanOf<kShapes, require_suited>> kernel(
    {.name = "cute.hopper", .operators = "matmul addmm linear gated_linear"});

}  // namespace
}  // namespace opsmith::device
