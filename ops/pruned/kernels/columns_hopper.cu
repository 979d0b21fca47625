// Blocks and scattered entries together on the tensor cores. After its blocks, each band of 64 units is a
// dense product over just the columns that its other entries use, wherever they lie.
#include "../blocks.h"
#include "../bundle_launch.cuh"
#include "../passes/passes.h"
#include "../used_columns.h"

namespace opsmith::sparse {
namespace {

constexpr int kSide = UsedColumns::kSide;

TurnedX turning_for(const Gemm& gemm) {
  return TurnedX::planned(gemm.m, gemm.k, ceil_div(gemm.n, kBundleUnits));
}

int64_t packed_bytes(const Gathering& steps) { return (steps.blocks + steps.gathered) * kSide * kSide * 2; }

class HopperColumns : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TurnedOutput::require_suited(problem, gemm);
    const auto& pattern = problem.prepared<Pattern>("W");
    int64_t taken_before = -1;
    for (const int least : {kSide * kSide / BlockPlan::kBreakEven, kSide * kSide}) {
      const Cut cut{kSide, kSide, least};
      const int64_t taken = TileCount::of(offers.context(), pattern, cut).entries;
      if (std::exchange(taken_before, taken) == taken) continue;
      const Gathering& steps = Gathering::of(offers.context(), pattern, cut);
      const auto copied = static_cast<double>(packed_bytes(steps) + turning_for(gemm).bytes());
      offers.add({{"least", least}},
                 estimate::pass(2 * copied) + BundleLaunch::seconds(problem, steps.bundling));
    }
  }

  HopperColumns(const Problem& problem, Planner& planner)
      : gemm_(problem),
        cut_(Cut::from({{"height", kSide}, {"width", kSide}, {"least", planner.config()["least"]}})),
        launch_(planner, gemm_, steps_of(problem, planner).bundling, hopper_bundles<kSide, true>),
        x_(turning_for(gemm_)) {
    const Gathering& steps = steps_of(problem, planner);
    require_modest(problem, "the packed columns and the turned x",
                   static_cast<double>(packed_bytes(steps) + x_.bytes()));
    packed_ = planner.reserve(packed_bytes(steps));
    turned_ = planner.reserve(x_.bytes());
    counts_ = planner.reserve((1 + x_.slabs) * int64_t{sizeof(int)});
    planner.note(steps.blocks, " blocks of 64x64, and ", steps.gathered, " tiles of 64 gathered columns");
    planner.note("copies x, so that it lies by columns");
  }

  void prepare(const Context& context, const Call& call) const override {
    Tiles::of(context, call.prepared<Pattern>("W"), cut_);
    UsedColumns::of(context, call.prepared<Pattern>("W"), cut_);
  }

  void run(const Context& context, const Call& call) const override {
    const auto& pattern = call.prepared<Pattern>("W");
    const UsedColumns& format = UsedColumns::of(context, pattern, cut_);
    GemmCall bound = gemm_.bind(call);
    bound.b.data = context.scratch(packed_);
    TurnedX x = x_;
    x.data = context.scratch<cute::uint128_t>(turned_);
    x.counts = context.scratch<int>(counts_);
    x.wanted = format.columns;
    pack_blocks_and_gathered(context, call["W_values"], Tiles::of(context, pattern, cut_).view,
                             format.gathered.view, format.positions, bound.b.data,
                             {x.counts, static_cast<size_t>(1 + x.slabs)});
    launch_(context, gemm_, bound, format.bundles.view, x);
  }

 private:
  const Gathering& steps_of(const Problem& problem, Planner& planner) const {
    return Gathering::of(planner.context(), problem.prepared<Pattern>("W"), cut_);
  }

  Gemm gemm_;
  Cut cut_;
  BundleLaunch launch_;
  TurnedX x_;
  Scratch packed_, turned_, counts_;
};

const KernelOf<HopperColumns> kernel({.name = "cute.hopper_columns", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
