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
const HopperKernels kKernels{kShapes, std::extent_v<decltype(kShapes)>};

struct HalfGemm : HopperPlan {
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    const DType dtype = gemm.a.dtype;
    require(is_half(dtype), gemm.a.argument, " has dtype ", dtype, ", not float16 or bfloat16");
    HopperPlan::offer(problem, offers, kKernels);
  }

  HalfGemm(const Problem& problem, Planner& planner) : HopperPlan(problem, planner, kKernels) {}
};

const KernelOf<HalfGemm> kernel({.name = "cute.hopper", .operators = "matmul addmm linear gated_linear"});

}  // namespace
}  // namespace opsmith::device
