#pragma once

#include "bundle_gemm.cuh"
#include "estimate.h"

namespace opsmith::sparse {

/// The part of a plan that launches one of the `hopper_bundles` kernels.
class BundleLaunch {
 public:
  using Kernel = void (*)(BundleJob);

  static double seconds(const Problem& problem, const Bundling& bundling) {
    const int64_t slabs = ceil_div(Gemm(problem).m, kSlabRows);
    const Cut cut = bundling.cut;
    double rows = 0;
    for (const Bundling::Step& step : bundling.steps) {
      // L2 gives less for gathered columns, and for rows of half a line.
      rows += kSlabRows * (step.left == kGathered ? 1.3 : cut.width < 64 ? 1.2 : 1);
      for (const int32_t tile : step.tiles) rows += tile < 0 ? 0 : cut.height;
    }
    return estimate::through_l2(problem, rows * static_cast<double>(slabs * cut.width * 2),
                                slabs * std::ssize(bundling.lengths()));
  }

  BundleLaunch(Planner& planner, const Gemm& gemm, const Bundling& bundling, Kernel kernel)
      : kernel_(kernel), height_(bundling.cut.height), side_(bundling.cut.width) {
    constexpr int kBesideStages = device::kStagesOffset + TurnedOutput::kSharedBytes;
    const Gpu& gpu = planner.context().gpu();
    const int stage_bytes = bundle_stage_bytes(side_);
    fixed_.stages = std::min((gpu.shared_memory_per_block - kBesideStages) / stage_bytes, device::kMaxStages);
    fixed_.deal = BandDeal::fairest(bundling.lengths(), ceil_div(gemm.m, kSlabRows), gpu.multiprocessors,
                                    192.0 / side_);
    grid_ = {fixed_.deal.blocks, device::kHopperThreads, kBesideStages + fixed_.stages * stage_bytes};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel));
  }

  void operator()(const Context& context, const Gemm& gemm, const GemmCall& call, const BundlesView& bundles,
                  const TurnedX& turned = {}) const {
    BundleJob job = fixed_;
    job.out = TurnedOutput::of(gemm, call, height_);
    job.x = device::make_tensor_map(call.a, {call.m, call.k, gemm.a.leading(), {1, 1}, kSlabRows, side_ * 2});
    job.turned = turned;
    job.bundles = bundles;
    device::launch(context, grid_, kernel_, job);
  }

 private:
  Kernel kernel_;
  int height_;
  int side_;
  BundleJob fixed_{};
  device::Grid grid_{};
};

}  // namespace opsmith::sparse
