// The Hopper GEMM for int8 and fp8.
#include "opsmith/cuda/hopper_plan.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {
    hopper_kernel<ByteMath, 64, 256>(), hopper_kernel<ByteMath, 128, 128>(),
    hopper_kernel<ByteMath, 64, 128>(), hopper_kernel<ByteMath, 64, 32>(),
    hopper_kernel<ByteMath, 64, 16>(),
};

void require_suited(const Problem& /*problem*/, const Gemm& gemm) {
  const DType dtype = gemm.a.dtype;
  require(dtype == DType::int8 || is_fp8(dtype), gemm.a.argument, " has dtype ", dtype, ", not int8 or fp8");
}

const KernelOf<HopperPlanOf<kShapes, require_suited>> kernel(
    {.name = "cute.hopper_8bit", .operators = "matmul addmm linear scaled_matmul"});

}  // namespace
}  // namespace opsmith::device
