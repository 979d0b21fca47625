// Blocks and scattered entries together on Hopper's tensor cores. After its blocks, each row block of 64
// features runs a dense product over just the columns that its other entries use, gathered from x.
#include "../blocks.h"
#include "../passes/passes.h"
#include "../row_group_launch.cuh"
#include "../used_columns.h"

namespace opsmith::sparse {
namespace {

constexpr int kSide = UsedColumns::kSide;

TransposedX transpose_for(const Gemm& gemm) {
  return TransposedX::planned(gemm.m, gemm.k, ceil_div(gemm.n, kRowGroupFeatures));
}

int64_t packed_bytes(const GatherSchedule& steps) {
  return (steps.blocks + steps.gathered) * kSide * kSide * 2;
}

class HopperColumns : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TransposedOutput::require_suited(problem, gemm);
    const auto& pattern = problem.prepared<Pattern>("W");
    int64_t taken_before = -1;
    for (const int least : {kSide * kSide / BlockPlan::kBreakEven, kSide * kSide}) {
      const Tiling tiling{kSide, kSide, least};
      const int64_t taken = TileCount::of(offers.context(), pattern, tiling).entries;
      if (std::exchange(taken_before, taken) == taken) continue;
      const GatherSchedule& steps = GatherSchedule::of(offers.context(), pattern, tiling);
      const auto copied = static_cast<double>(packed_bytes(steps) + transpose_for(gemm).bytes());
      offers.add({{"least", least}},
                 estimate::pass(2 * copied) + RowGroupLaunch::seconds(problem, steps.grouping));
    }
  }

  HopperColumns(const Problem& problem, Planner& planner)
      : gemm_(problem),
        tiling_(Tiling::from({{"height", kSide}, {"width", kSide}, {"least", planner.config()["least"]}})),
        launch_(planner, gemm_, steps_of(problem, planner).grouping, hopper_row_groups<kSide, true>),
        x_(transpose_for(gemm_)) {
    const GatherSchedule& steps = steps_of(problem, planner);
    require_modest(problem, "the packed columns and the transposed x",
                   static_cast<double>(packed_bytes(steps) + x_.bytes()));
    packed_ = planner.reserve(packed_bytes(steps));
    transposed_ = planner.reserve(x_.bytes());
    counts_ = planner.reserve((1 + x_.m_tiles) * int64_t{sizeof(int)});
    planner.note(steps.blocks, " blocks of 64x64, and ", steps.gathered, " tiles of 64 gathered columns");
    planner.note("copies x, so that it lies by columns");
  }

  void prepare(const Context& context, const Call& call) const override {
    Tiles::of(context, call.prepared<Pattern>("W"), tiling_);
    UsedColumns::of(context, call.prepared<Pattern>("W"), tiling_);
  }

  void run(const Context& context, const Call& call) const override {
    const auto& pattern = call.prepared<Pattern>("W");
    const UsedColumns& format = UsedColumns::of(context, pattern, tiling_);
    GemmCall bound = gemm_.bind(call);
    bound.b.data = context.scratch(packed_);
    TransposedX x = x_;
    x.data = context.scratch<cute::uint128_t>(transposed_);
    x.counts = context.scratch<int>(counts_);
    x.wanted = format.columns;
    pack_blocks_and_gathered(context, call["W_values"], Tiles::of(context, pattern, tiling_).view,
                             format.gathered.view, format.positions, bound.b.data,
                             {x.counts, static_cast<size_t>(1 + x.m_tiles)});
    launch_(context, gemm_, bound, format.row_groups.view, x);
  }

 private:
  const GatherSchedule& steps_of(const Problem& problem, Planner& planner) const {
    return GatherSchedule::of(planner.context(), problem.prepared<Pattern>("W"), tiling_);
  }

  Gemm gemm_;
  Tiling tiling_;
  RowGroupLaunch launch_;
  TransposedX x_;
  Scratch packed_, transposed_, counts_;
};

const KernelOf<HopperColumns> kernel({.name = "cute.hopper_columns", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
