// Each band of 64 units as a dense product over just the columns that it uses, wherever they lie. So blocks
// and scattered entries run together on the tensor cores. A first pass turns x, which makes each column a run
// of memory that can be gathered.
#include "../bundle_gemm.cuh"
#include "../passes/passes.h"
#include "../used_columns.h"

namespace opsmith::sparse {
namespace {

constexpr Cut kCut = UsedColumns::kCut;

struct GatheredColumns {
  static constexpr device::Major kMajor = device::Major::MN;
  static constexpr bool kByCopyEngine = false;

  /// A warp copies 16 of a tile's columns, each with one instruction.
  class Reader {
   public:
    __device__ Reader(const GatheredColumns& x, const Band& bundle)
        : slab_(x.turned + bundle.group * x.slab_chunks + threadIdx.x % 32),
          columns_(x.columns + int64_t{bundle.first} * kCut.width + first_line() + threadIdx.x % 16),
          ahead_{columns_[0], columns_[kCut.width]} {}

    __device__ void fetch(int /*left*/, char* to, uint64_t* /*arrival*/) {
      const int own = ahead_[0];
      ahead_[0] = ahead_[1];
      ahead_[1] = columns_[UsedColumns::kSpareTiles * kCut.width];
      columns_ += kCut.width;
      using Piece = device::SharedTile<kCut.width, 64>;
      const int lane = threadIdx.x % 32;
      const Piece piece{to + lane / 8 * Piece::kBytes + first_line() * 128};
#pragma unroll
      for (int line = 0; line < 16; ++line) {
        const int64_t column = __shfl_sync(~0u, own, line);
        cute::SM80_CP_ASYNC_CACHEGLOBAL<cute::uint128_t>::copy(slab_[column * 32],
                                                               piece.chunk(line, lane % 8 * 8));
      }
    }

   private:
    static __device__ int first_line() { return threadIdx.x / 32 * 16; }

    const cute::uint128_t* slab_;
    const int32_t* columns_;
    int ahead_[UsedColumns::kSpareTiles];
  };

  const cute::uint128_t* turned;
  int64_t slab_chunks;
  const int32_t* columns;
};

int64_t turned_bytes(const Gemm& gemm) { return round_up(gemm.m, kSlabRows) * gemm.k * 2; }

class HopperColumns : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TurnedOutput::require_suited(problem, gemm);
    const TileCount& count = count_of(problem, offers.context());
    const auto packed = static_cast<double>(count.tiles * kCut.area() * 2);
    const auto turned = static_cast<double>(turned_bytes(gemm));
    require_modest(problem, "the packed columns and the turned x", packed + turned);
    BundleLaunch<GatheredColumns>::offer(problem, offers, {}, Bundling::in_order(count, kCut), count.tiles,
                                         estimate::pass(2 * (packed + turned)));
  }

  HopperColumns(const Problem& problem, Planner& planner)
      : gemm_(problem),
        launch_(planner, gemm_, Bundling::in_order(count_of(problem, planner.context()), kCut),
                hopper_bundles<kCut.width, GatheredColumns>) {
    const TileCount& count = count_of(problem, planner.context());
    packed_ = planner.reserve(count.tiles * kCut.area() * 2);
    turned_ = planner.reserve(turned_bytes(gemm_));
    planner.note(count.entries, " entries in ", count.tiles, " tiles of 64 gathered columns");
    planner.note("copies x, so that it lies by columns");
  }

  void prepare(const Context& context, const Call& call) const override {
    UsedColumns::of(context, call.prepared<Pattern>("W"));
  }

  void run(const Context& context, const Call& call) const override {
    const UsedColumns& format = UsedColumns::of(context, call.prepared<Pattern>("W"));
    GemmCall bound = gemm_.bind(call);
    bound.b.data = context.scratch(packed_);
    auto* const turned = context.scratch<cute::uint128_t>(turned_);
    pack_and_turn(context, call["W_values"], format.tiles.view, bound, kSlabRows, turned);
    launch_(context, TurnedOutput::of(gemm_, bound, kCut.height), format.bundles.view,
            {turned, bound.k * kSlabRows / 8, format.columns});
  }

 private:
  static const TileCount& count_of(const Problem& problem, const Context& context) {
    return UsedColumns::count(context, problem.prepared<Pattern>("W"));
  }

  Gemm gemm_;
  BundleLaunch<GatheredColumns> launch_;
  Scratch packed_, turned_;
};

const KernelOf<HopperColumns> kernel({.name = "cute.hopper_columns", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
