// Dense blocks on Hopper. The copy engine brings each step's columns of x.
#include "../blocks.h"
#include "../bundle_gemm.cuh"

namespace opsmith::sparse {
namespace {

struct AdjacentColumns {
  static constexpr device::Major kMajor = device::Major::K;

  class Reader {
   public:
    __device__ Reader(const AdjacentColumns& x, const Band& bundle)
        : map_(x.map), top_(bundle.group * kSlabRows) {}

    __device__ void fetch(int left, char* to, uint64_t* arrival) const {
      if (threadIdx.x == 0) cute::SM90_TMA_LOAD_4D::copy(&map_, arrival, kNoHint, to, left, top_, 0, 0);
    }

   private:
    const device::TensorMap& map_;
    int top_;
  };

  device::TensorMap map;
};

using Launch = BundleLaunch<AdjacentColumns>;

class HopperBlocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    TurnedOutput::require_suited(problem, Gemm(problem));
    for (const int side : {64, 32}) {
      for (const auto& [cut, blocks, others] : choices(problem, offers.context(), side, Reads::in_place)) {
        const Bundling& bundling = Bundling::of(offers.context(), problem.prepared<Pattern>("W"), cut);
        offers.add(cut.config(), others + Launch::seconds(problem, bundling));
      }
    }
  }

  HopperBlocks(const Problem& problem, Planner& planner)
      : BlockPlan(problem, planner, Reads::in_place),
        launch_(
            planner, gemm(), Bundling::of(planner.context(), problem.prepared<Pattern>("W"), cut()),
            cut().width == 32 ? hopper_bundles<32, AdjacentColumns> : hopper_bundles<64, AdjacentColumns>),
        key_(cut().config()) {
    key_.add("in_place", in_place());
  }

  void prepare(const Context& context, const Call& call) const override {
    BlockPlan::prepare(context, call);
    bundles(context, call);
  }

  void run(const Context& context, const Call& call) const override {
    const GemmCall bound = start(context, call);
    const device::TensorMapShape shape{bound.m, bound.k,   gemm().a.leading(),
                                       {1, 1},  kSlabRows, cut().width * 2};
    launch_(context, TurnedOutput::of(gemm(), bound, cut().height), bundles(context, call),
            {device::make_tensor_map(bound.a, shape)});
  }

 private:
  const BundlesView& bundles(const Context& context, const Call& call) const {
    const auto& pattern = call.prepared<Pattern>("W");
    const auto make = [&] {
      return new Bundles(Bundling::of(context, pattern, cut()), TileCount::of(context, pattern, cut()),
                         pattern, in_place());
    };
    return pattern.format(context, "bundles", key_, make).view;
  }

  Launch launch_;
  Config key_;
};

const KernelOf<HopperBlocks> kernel({.name = "cute.hopper_blocks", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
