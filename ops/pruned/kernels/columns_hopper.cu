// Blocks and scattered entries together on the tensor cores. After its blocks, each band of 64 units is a
// dense product over just the columns that its other entries use, wherever they lie. A first pass turns x,
// which makes each column a run of memory that can be gathered.
#include "../blocks.h"
#include "../bundle_gemm.cuh"
#include "../passes/passes.h"
#include "../used_columns.h"

namespace opsmith::sparse {
namespace {

constexpr int kSide = UsedColumns::kSide;

struct TurnedColumns {
  static constexpr device::Major kMajor = device::Major::MN;

  class Reader {
   public:
    __device__ Reader(const TurnedColumns& x, const Band& bundle)
        : map_(x.map),
          group_(bundle.group),
          slab_(x.turned + bundle.group * x.slab_chunks + threadIdx.x % 32),
          columns_(x.columns + int64_t{bundle.first} * kSide + first_line() + threadIdx.x % 16),
          ahead_{columns_[0], columns_[kSide]} {}

    __device__ void fetch(int left, char* to, uint64_t* arrival) {
      const int own = ahead_[0];
      ahead_[0] = ahead_[1];
      ahead_[1] = columns_[UsedColumns::kSpareSteps * kSide];
      columns_ += kSide;
      if (left == kGathered) return gather(own, to);
      if (threadIdx.x != 0) return;
#pragma unroll
      for (int piece = 0; piece < kSlabRows / 64; ++piece)
        cute::SM90_TMA_LOAD_4D::copy(&map_, arrival, kNoHint, to + piece * Piece::kBytes, 64 * piece, left,
                                     group_, 0);
    }

   private:
    using Piece = device::SharedTile<kSide, 64>;

    static __device__ int first_line() { return threadIdx.x / 32 * 16; }

    /// A warp copies 16 columns, each with one instruction.
    __device__ void gather(int own, char* to) const {
      const int lane = threadIdx.x % 32;
      const Piece piece{to + lane / 8 * Piece::kBytes + first_line() * 128};
#pragma unroll
      for (int line = 0; line < 16; ++line) {
        const int column = __shfl_sync(~0u, own, line);
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
            slab_[int64_t{max(column, 0)} * 32], piece.chunk(line, lane % 8 * 8), column >= 0);
      }
    }

    const device::TensorMap& map_;
    int group_;
    const cute::uint128_t* slab_;
    const int32_t* columns_;
    int ahead_[UsedColumns::kSpareSteps];
  };

  device::TensorMap map;
  const cute::uint128_t* turned;
  int64_t slab_chunks;
  const int32_t* columns;
};

using Launch = BundleLaunch<TurnedColumns>;

int64_t turned_bytes(const Gemm& gemm) { return round_up(gemm.m, kSlabRows) * gemm.k * 2; }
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
      const auto copied = static_cast<double>(packed_bytes(steps) + turned_bytes(gemm));
      offers.add({{"least", least}}, estimate::pass(2 * copied) + Launch::seconds(problem, steps.bundling));
    }
  }

  HopperColumns(const Problem& problem, Planner& planner)
      : gemm_(problem),
        cut_(Cut::from({{"height", kSide}, {"width", kSide}, {"least", planner.config()["least"]}})),
        launch_(planner, gemm_, steps_of(problem, planner).bundling, hopper_bundles<kSide, TurnedColumns>) {
    const Gathering& steps = steps_of(problem, planner);
    require_modest(problem, "the packed columns and the turned x",
                   static_cast<double>(packed_bytes(steps) + turned_bytes(gemm_)));
    packed_ = planner.reserve(packed_bytes(steps));
    turned_ = planner.reserve(turned_bytes(gemm_));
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
    auto* const turned = context.scratch<cute::uint128_t>(turned_);
    pack_and_turn(context, call["W_values"], Tiles::of(context, pattern, cut_).view, format.gathered.view,
                  format.positions, bound, kSlabRows, turned);
    const MatrixView slabs{turned, bound.a.dtype, kSlabRows, 1, {0, bound.k * kSlabRows}};
    const device::TensorMapShape shape{bound.k, kSlabRows, kSlabRows, {1, ceil_div(bound.m, kSlabRows)},
                                       kSide,   128};
    launch_(context, TurnedOutput::of(gemm_, bound, kSide), format.bundles.view,
            {device::make_tensor_map(slabs, shape), turned, bound.k * kSlabRows / 8, format.columns});
  }

 private:
  const Gathering& steps_of(const Problem& problem, Planner& planner) const {
    return Gathering::of(planner.context(), problem.prepared<Pattern>("W"), cut_);
  }

  Gemm gemm_;
  Cut cut_;
  Launch launch_;
  Scratch packed_, turned_;
};

const KernelOf<HopperColumns> kernel({.name = "cute.hopper_columns", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
