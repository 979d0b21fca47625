#pragma once

#include "estimate.h"
#include "row_group_gemm.cuh"

namespace opsmith::sparse {

/// The part of a plan that launches one of the `hopper_row_groups` kernels.
class RowGroupLaunch {
 public:
  using Kernel = void (*)(RowGroupJob);

  static double seconds(const Problem& problem, const RowGrouping& grouping) {
    const int64_t m_tiles = ceil_div(Gemm(problem).m, kTileM);
    const Tiling tiling = grouping.tiling;
    double rows = 0;
    for (const RowGrouping::Step& step : grouping.steps) {
      // L2's bandwidth is lower for gathered columns, and for rows of half a cache line.
      rows += kTileM * (step.column_offset == kGathered ? 1.3 : tiling.width < 64 ? 1.2 : 1);
      for (const int32_t tile : step.tiles) rows += tile < 0 ? 0 : tiling.height;
    }
    return estimate::through_l2(problem, rows * static_cast<double>(m_tiles * tiling.width * 2),
                                m_tiles * std::ssize(grouping.lengths()));
  }

  RowGroupLaunch(Planner& planner, const Gemm& gemm, const RowGrouping& grouping, Kernel kernel)
      : kernel_(kernel), height_(grouping.tiling.height), side_(grouping.tiling.width) {
    constexpr int kBesideStages = device::kHeaderBytes + TransposedOutput::kSharedBytes;
    const Gpu& gpu = planner.context().gpu();
    const int stage_bytes = row_group_stage_bytes(side_);
    fixed_.stages = std::min((gpu.shared_memory_per_block - kBesideStages) / stage_bytes, device::kMaxStages);
    fixed_.scheduler =
        balance_row_blocks(grouping.lengths(), ceil_div(gemm.m, kTileM), gpu.multiprocessors, 192.0 / side_);
    grid_ = {fixed_.scheduler.ctas, device::kHopperThreads, kBesideStages + fixed_.stages * stage_bytes};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel);
  }

  void operator()(const Context& context, const Gemm& gemm, const GemmCall& call,
                  const RowGroupsView& row_groups, const TransposedX& transposed = {}) const {
    RowGroupJob job = fixed_;
    job.out = TransposedOutput::of(gemm, call, height_);
    job.x = device::make_tensor_map(call.a, {call.m, call.k, gemm.a.leading(), {1, 1}, kTileM, side_ * 2});
    job.transposed = transposed;
    job.row_groups = row_groups;
    device::launch(context, grid_, kernel_, job);
  }

 private:
  Kernel kernel_;
  int height_;
  int side_;
  RowGroupJob fixed_{};
  device::Grid grid_{};
};

}  // namespace opsmith::sparse
