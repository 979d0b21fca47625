#pragma once

#include "opsmith/gemm.h"

#ifdef __CUDACC__
#include "opsmith/device/hopper_gemm.cuh"
#endif

namespace opsmith::device {

/// One instantiation of the Hopper GEMM, with the shape of a consumer warpgroup's accumulators.
struct HopperKernel {
  int rows;
  int columns;
  const void* function;
};

#ifdef __CUDACC__
/// Instantiates the kernel in which each consumer warpgroup accumulates kRows × kColumns.
template <class Math, int kRows, int kColumns, class Functor = NoFunctor>
HopperKernel hopper_kernel() {
  return {kRows, kColumns, reinterpret_cast<const void*>(hopper_gemm<Math, kRows / 64, kColumns, Functor>)};
}
#endif

struct HopperKernels {
  const HopperKernel* first;
  int count;
  bool has_functor = false;  ///< a functor rules out split-K and swapped operands

  const HopperKernel* begin() const { return first; }
  const HopperKernel* end() const { return first + count; }
};

/// The host's side of the Hopper GEMM, for any problem that lowers to a Gemm. It packs operands that TMA
/// can't read, and adds a second pass for split-K or for an epilogue that the kernel can't fuse.
class HopperPlan : public Plan {
 public:
  /// Offers the promising tilings, with estimates from a model of the GPU.
  static void offer(const Problem& problem, Offers& offers, HopperKernels kernels);

  HopperPlan(const Problem& problem, Planner& planner, HopperKernels kernels);
  HopperPlan(const HopperPlan&) = delete;
  HopperPlan& operator=(const HopperPlan&) = delete;
  ~HopperPlan() override;

  void run(const Context& context, const Call& call) const override;

 protected:
  void run_with(const Context& context, const Call& call, const void* functor) const;

 private:
  class Steps;
  const Steps* steps_;
};

/// The plan for an array of kernels with no functor. `require_suited` declines what they aren't compiled for.
template <const auto& kKernels, void (*require_suited)(const Problem&, const Gemm&)>
struct HopperPlanOf : HopperPlan {
  static HopperKernels kernels() { return {kKernels, sizeof kKernels / sizeof *kKernels}; }
  static void offer(const Problem& problem, Offers& offers) {
    require_suited(problem, Gemm(problem));
    HopperPlan::offer(problem, offers, kernels());
  }
  HopperPlanOf(const Problem& problem, Planner& planner) : HopperPlan(problem, planner, kernels()) {}
};

}  // namespace opsmith::device
