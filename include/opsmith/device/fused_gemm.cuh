// Opsmith's Hopper GEMM with an epilogue of your own.
#pragma once

#include "opsmith/cuda/hopper_plan.h"
#include "opsmith/cuda/launch.h"

namespace opsmith {

/// The plan of an operator that multiplies float16 or bfloat16 matrices and passes each element through
/// `Epilogue` on its way to memory. The operator names its inputs as `matmul` does (a, b) or as `linear`
/// does (x, weight), and may have any others. `Epilogue` is copied to the GPU, and has
///
///     explicit Epilogue(const Call& call);
///     __device__ float operator()(float value, int row, int column) const;
///
/// Rows count through the batch dimensions of the first operand, which must fold into them.
template <class Epilogue>
class FusedGemm : public device::HopperPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) { HopperPlan::offer(problem, offers, kernels()); }

  FusedGemm(const Problem& problem, Planner& planner) : HopperPlan(problem, planner, kernels()) {}

  void run(const Context& context, const Call& call) const override {
    const Epilogue epilogue(call);
    run_with(context, call, &epilogue);
  }

 private:
  static device::HopperKernels kernels() {
    static const device::HopperKernel kernel = device::hopper_kernel<device::HalfMath, 64, 128, Epilogue>();
    return {.first = &kernel, .count = 1, .has_functor = true};
  }
};

}  // namespace opsmith
