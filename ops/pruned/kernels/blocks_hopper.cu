// Dense blocks on Hopper. The copy engine brings each step's columns of x.
#include "../blocks.h"
#include "../bundle_launch.cuh"

namespace opsmith::sparse {
namespace {

class HopperBlocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    TurnedOutput::require_suited(problem, Gemm(problem));
    for (const int side : {64, 32}) {
      for (const auto& [cut, blocks, others] : choices(problem, offers.context(), side, Reads::in_place)) {
        const Bundling& bundling = Bundling::of(offers.context(), problem.prepared<Pattern>("W"), cut);
        offers.add(cut.config(), others + BundleLaunch::seconds(problem, bundling));
      }
    }
  }

  HopperBlocks(const Problem& problem, Planner& planner)
      : BlockPlan(problem, planner, Reads::in_place),
        launch_(planner, gemm(), Bundling::of(planner.context(), problem.prepared<Pattern>("W"), cut()),
                cut().width == 32 ? hopper_bundles<32, false> : hopper_bundles<64, false>),
        key_(cut().config()) {
    key_.add("in_place", in_place());
    key_.add("dense_stride", dense_stride());
  }

  void prepare(const Context& context, const Call& call) const override {
    BlockPlan::prepare(context, call);
    bundles(context, call);
  }

  void run(const Context& context, const Call& call) const override {
    launch_(context, gemm(), start(context, call), bundles(context, call));
  }

 private:
  const BundlesView& bundles(const Context& context, const Call& call) const {
    const auto& pattern = call.prepared<Pattern>("W");
    const auto make = [&] {
      return new Bundles(Bundling::of(context, pattern, cut()), TileCount::of(context, pattern, cut()),
                         pattern, in_place(), dense_stride());
    };
    return pattern.format(context, "bundles", key_, make).view;
  }

  BundleLaunch launch_;
  Config key_;
};

const KernelOf<HopperBlocks> kernel({.name = "cute.hopper_blocks",
                                     .operators = "sparse_linear masked_linear"});

}  // namespace
}  // namespace opsmith::sparse
