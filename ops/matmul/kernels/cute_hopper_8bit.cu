// The Hopper GEMM for int8 and fp8.
#include "opsmith/cuda/hopper_plan.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {
    hopper_kernel<ByteMath, 64, 256>(), hopper_kernel<ByteMath, 128, 128>(),
    hopper_kernel<ByteMath, 64, 128>(), hopper_kernel<ByteMath, 64, 32>(),
    hopper_kernel<ByteMath, 64, 16>(),
};
const HopperKernels kKernels{kShapes, std::extent_v<decltype(kShapes)>};

struct ByteGemm : HopperPlan {
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    const DType dtype = gemm.a.dtype;
    require(dtype == DType::int8 || is_fp8(dtype), gemm.a.argument, " has dtype ", dtype,
            ", not int8 or fp8");
    HopperPlan::offer(problem, offers, kKernels);
  }

  ByteGemm(const Problem& problem, Planner& planner) : HopperPlan(problem, planner, kKernels) {}
};

const KernelOf<ByteGemm> kernel({.name = "cute.hopper_8bit",
                                 .operators = "matmul addmm linear scaled_matmul"});

}  // namespace
}  // namespace opsmith::device
