// Block-sparse GEMM on Hopper, without gathered columns.
#include "../blocks.h"
#include "../row_group_launch.cuh"

namespace opsmith::sparse {
namespace {

class HopperBlocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    TransposedOutput::require_suited(problem, Gemm(problem));
    for (const int side : {64, 32}) {
      for (const auto& [tiling, blocks, others] : choices(problem, offers.context(), side, Reads::in_place)) {
        const RowGrouping& grouping =
            RowGrouping::of(offers.context(), problem.prepared<Pattern>("W"), tiling);
        offers.add(tiling.config(), others + RowGroupLaunch::seconds(problem, grouping));
      }
    }
  }

  HopperBlocks(const Problem& problem, Planner& planner)
      : BlockPlan(problem, planner, Reads::in_place),
        launch_(planner, gemm(), RowGrouping::of(planner.context(), problem.prepared<Pattern>("W"), tiling()),
                tiling().width == 32 ? hopper_row_groups<32, false> : hopper_row_groups<64, false>),
        key_(tiling().config()) {
    key_.add("in_place", in_place());
    key_.add("dense_stride", dense_stride());
  }

  void prepare(const Context& context, const Call& call) const override {
    BlockPlan::prepare(context, call);
    row_groups(context, call);
  }

  void run(const Context& context, const Call& call) const override {
    launch_(context, gemm(), start(context, call), row_groups(context, call));
  }

 private:
  const RowGroupsView& row_groups(const Context& context, const Call& call) const {
    const auto& pattern = call.prepared<Pattern>("W");
    const auto make = [&] {
      return new RowGroups(RowGrouping::of(context, pattern, tiling()),
                           TileCount::of(context, pattern, tiling()), pattern, in_place(), dense_stride());
    };
    return pattern.format(context, "row groups", key_, make).view;
  }

  RowGroupLaunch launch_;
  Config key_;
};

const KernelOf<HopperBlocks> kernel({.name = "cute.hopper_blocks",
                                     .operators = "sparse_linear masked_linear"});

}  // namespace
}  // namespace opsmith::sparse
