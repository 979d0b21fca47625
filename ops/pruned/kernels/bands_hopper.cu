// Dense blocks on Hopper. The copy engine brings each block's columns of x.
#include "../band_gemm.cuh"
#include "../blocks.h"
#include "../estimate.h"

namespace opsmith::sparse {
namespace {

struct AdjacentColumns {
  static constexpr device::Major kMajor = device::Major::K;
  static constexpr int kArrivals = 1;

  class Reader {
   public:
    __device__ Reader(const AdjacentColumns& x, const TilesView& blocks, const Band& band)
        : map_(x.map),
          lefts_(blocks.lefts + band.first),
          top_(band.group * kSlabRows),
          bytes_(kSlabRows * blocks.cut.width * 2) {}

    __device__ void look_ahead() { left_ = *lefts_++; }

    __device__ void fetch(Ring& ring, device::RingPosition position, char* to) const {
      constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
      if (threadIdx.x != 0) return;
      ring.expect(position, bytes_);
      cute::SM90_TMA_LOAD_4D::copy(&map_, ring.arrival_barrier(position), kHint, to, left_, top_, 0, 0);
    }

   private:
    const device::TensorMap& map_;
    const int32_t* lefts_;
    int top_;
    int bytes_;
    int left_ = 0;
  };

  device::TensorMap map;
};

using Launch = BandLaunch<AdjacentColumns>;

struct Compiled {
  int height;
  int width;
  Launch::Kernel kernel;
};
const Compiled kCompiled[] = {{128, 64, hopper_bands<128, 64, AdjacentColumns>},
                              {64, 64, hopper_bands<64, 64, AdjacentColumns>},
                              {64, 32, hopper_bands<64, 32, AdjacentColumns>}};

Launch::Kernel kernel_for(Cut cut) {
  for (const Compiled& shape : kCompiled) {
    if (shape.height == cut.height && shape.width == cut.width) return shape.kernel;
  }
  throw Unsupported("it has no block of ", cut.height, "x", cut.width);
}

class HopperBlocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TurnedOutput::require_suited(problem, gemm);
    const auto seconds = [&](Cut cut, int64_t blocks) {
      return estimate::tiled(problem, gemm, cut, blocks, kSlabRows, 650e12);
    };
    for (const Compiled& shape : kCompiled)
      BlockPlan::offer(problem, offers, shape.height, shape.width, seconds, Reads::in_place);
  }

  HopperBlocks(const Problem& problem, Planner& planner)
      : BlockPlan(problem, planner, Reads::in_place),
        launch_(planner, gemm(), cut(),
                TileCount::of(planner.context(), problem.prepared<Pattern>("W"), cut()), kernel_for(cut())) {}

 private:
  void multiply(const Context& context, const GemmCall& call, const TilesView& blocks) const override {
    const device::TensorMapShape shape{call.m, call.k,    gemm().a.leading(),
                                       {1, 1}, kSlabRows, cut().width * 2};
    launch_(context, TurnedOutput::of(gemm(), call), blocks, in_place(),
            {device::make_tensor_map(call.a, shape)});
  }

  Launch launch_;
};

const KernelOf<HopperBlocks> kernel({.name = "cute.hopper_bands", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
