#pragma once

#include "opsmith/gemm.h"

#ifdef __CUDACC__
#include "opsmith/device/hopper_gemm.cuh"
#endif

namespace opsmith::device {

/// A compiled instance of the Hopper GEMM, by the shape that one consumer warpgroup sums.
struct HopperKernel {
  int rows;
  int columns;
  const void* function;
};

#ifdef __CUDACC__
/// Compiles the kernel in which each consumer warpgroup sums kRows × kColumns.
template <class Math, int kRows, int kColumns, class Functor = NoFunctor>
HopperKernel hopper_kernel() {
  return {kRows, kColumns, reinterpret_cast<const void*>(hopper_gemm<Math, kRows / 64, kColumns, Functor>)};
}
#endif

struct HopperKernels {
  const HopperKernel* first;
  int count;
  bool has_functor = false;  ///< then sums must meet it whole and in place: no splitting, no swapping

  const HopperKernel* begin() const { return first; }
  const HopperKernel* end() const { return first + count; }
};

/// The host's side of the Hopper GEMM, for any problem that lowers to a Gemm. It packs operands that the copy
/// engine can't read, and adds a finishing pass when K is split or the epilogue doesn't fit the kernel's.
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

}  // namespace opsmith::device
