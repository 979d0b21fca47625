// Dense blocks in the Hopper GEMM's pipeline and epilogue. A tile of the output is 256 rows of x by one band,
// and its loop along K visits only that band's blocks.
#include <cutlass/arch/reg_reconfig.h>

#include "../blocks.h"
#include "../estimate.h"
#include "opsmith/device/epilogue.cuh"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::HopperParameters;
using Ring = device::Pipeline<device::kMaxStages>;

constexpr int kRows = 256;
constexpr int kBuffers = 2;
constexpr int kBesideStages =
    device::kStagesOffset + device::kConsumerWarps * kBuffers * device::kBufferBytes;

constexpr int stage_bytes(int height, int width) { return (kRows + height) * width * 2; }

/// Calls `visit(first row, band)` for the block's tiles. Bands are sorted by length, and blocks take them
/// back and forth, so that one that had a long band gets a short one next.
template <class Visit>
__device__ void for_each_tile(const HopperParameters& p, const TilesView& blocks, const Visit& visit) {
  const auto count = static_cast<uint32_t>(ceil_div(p.call.m, kRows) * blocks.band_count);
#pragma unroll 1
  for (uint32_t first = 0, own = blockIdx.x; first + own < count;
       first += gridDim.x, own = gridDim.x - 1 - own) {
    const uint32_t slab = (first + own) / blocks.band_count;
    visit(static_cast<int>(slab * kRows), blocks.longest_first[first + own - slab * blocks.band_count]);
  }
}

template <int kHeight, int kWidth>
__device__ void produce(const HopperParameters& p, const TilesView& blocks, Ring& ring, char* stages) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  device::RingPosition position;
  for_each_tile(p, blocks, [&](int top, int band) {
#pragma unroll 1
    for (int block = blocks.offsets[band], end = blocks.offsets[band + 1]; block < end; ++block) {
      char* stage = stages + position.stage * stage_bytes(kHeight, kWidth);
      const int left = blocks.lefts[block];
      ring.wait_until_empty(position);
      ring.expect(position, stage_bytes(kHeight, kWidth));
      uint64_t* arrival = ring.arrival_barrier(position);
      cute::SM90_TMA_LOAD_4D::copy(&p.a, arrival, kHint, stage, left, top, 0, 0);
      cute::SM90_TMA_LOAD_4D::copy(&p.b, arrival, kHint, stage + kRows * kWidth * 2, 0, block * kHeight, 0,
                                   0);
      position.advance(p.stages);
    }
  });
}

template <int kHeight, int kWidth>
__device__ void consume(const HopperParameters& p, const TilesView& blocks, Ring& ring, char* stages,
                        int warp) {
  using Sums = device::Accumulators<2, kHeight>;
  const int group_row = warp / 4 * (kRows / 2);
  device::StageReader reader{.pipeline = ring,
                             .a = stages + group_row * kWidth * 2,
                             .b = stages + kRows * kWidth * 2,
                             .stage_bytes = stage_bytes(kHeight, kWidth),
                             .stages = p.stages,
                             .cluster = 1};
  device::FragmentStore store(
      p, stages + p.stages * stage_bytes(kHeight, kWidth) + warp * kBuffers * device::kBufferBytes);
  for_each_tile(p, blocks, [&](int top, int band) {
    const device::Fragment<Sums::kPieceColumns> corner{.first_row = top + group_row + 16 * (warp % 4),
                                                       .first_column = band * kHeight,
                                                       .rows = static_cast<int>(p.call.m),
                                                       .columns = static_cast<int>(p.call.n),
                                                       .lane = static_cast<int>(threadIdx.x % 32)};
    device::TileEpilogue<Sums, false, device::NoFunctor> epilogue(p, store, corner);
    // The shuffle shows the compiler that the loop is uniform.
    reader.k_blocks = __shfl_sync(~0u, blocks.offsets[band + 1] - blocks.offsets[band], 0);
    Sums sums;
    const auto multiply_as = [&]<class T>(T) {
      constexpr auto kAlongK = device::Major::K;
      device::multiply<device::Wgmma<T, T, float, kHeight, kAlongK, kAlongK, kWidth * 2>>(reader, sums.values,
                                                                                          [] {});
    };
    p.math == device::Math::bf16 ? multiply_as(cute::bfloat16_t{}) : multiply_as(cute::half_t{});
    epilogue.finish(sums, {});
  });
  store.drain();
}

template <int kHeight, int kWidth>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_blocks(const __grid_constant__ HopperParameters p,
                                                   const __grid_constant__ TilesView blocks) {
  extern __shared__ __align__(1024) char shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  char* stages = shared + device::kStagesOffset;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < p.stages) ring.initialize(threadIdx.x, device::kConsumerWarps);
  __syncthreads();
  device::await_previous_kernel();
  if (warp >= device::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == device::kConsumerWarps && cute::elect_one_sync())
      produce<kHeight, kWidth>(p, blocks, ring, stages);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<kHeight, kWidth>(p, blocks, ring, stages, warp);
  }
}

struct Compiled {
  int height;
  int width;
  void (*kernel)(HopperParameters, TilesView);
};
const Compiled kCompiled[] = {
    {128, 64, hopper_blocks<128, 64>}, {64, 64, hopper_blocks<64, 64>}, {32, 32, hopper_blocks<32, 32>}};

bool has_vector_rows(const opsmith::Matrix& x) {
  return x.row_major() && x.columns % 8 == 0 && x.row_alignment() >= 16;
}

class HopperBlocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name);
    require_chunks(gemm);
    require(std::max({gemm.m, gemm.n, gemm.k, ceil_div(gemm.m, kRows) * ceil_div(gemm.n, 32)}) < 1 << 30,
            "its sizes and tiles must each number under 2^30");
    require(has_vector_rows(gemm.out), "the rows of the output aren't whole, aligned 16-byte vectors");
    for (const opsmith::Matrix& x : {gemm.addend, gemm.residual}) {
      require(!x || x.row_stride == 0 || x.column_stride == 0 || has_vector_rows(x), x ? x.argument : "",
              " is neither a vector nor rows of whole, aligned 16-byte vectors");
    }
    for (const Compiled& shape : kCompiled) {
      BlockPlan::offer(problem, offers, shape.height, shape.width, [&](Cut cut, int64_t blocks) {
        return estimate::tiled(problem, gemm, cut, blocks, kRows, 650e12);
      });
    }
  }

  HopperBlocks(const Problem& problem, Planner& planner) : BlockPlan(problem, planner) {
    for (const Compiled& shape : kCompiled) {
      if (shape.height == cut().height && shape.width == cut().width) kernel_ = shape.kernel;
    }
    require(kernel_ != nullptr, "it has no block of ", cut().height, "x", cut().width);
    const int room = problem.gpu().shared_memory_per_block - kBesideStages;
    fixed_.stages = std::min(room / stage_bytes(cut().height, cut().width), device::kMaxStages);
    fixed_.buffers = kBuffers;
    fixed_.math = gemm().a.dtype == DType::bfloat16 ? device::Math::bf16 : device::Math::f16;
    fixed_.tma_store = true;
    fixed_.bare = gemm().bare();
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

 private:
  void multiply(const Context& context, const GemmCall& call, const TilesView& blocks) const override {
    const auto [height, width, least] = cut();
    const auto map = [](const MatrixView& x, int64_t rows, int64_t columns, int64_t leading, int box_rows,
                        int box_columns) {
      return device::make_tensor_map(x, {rows, columns, leading, {1, 1}, box_rows, box_columns * 2});
    };
    HopperParameters p = fixed_;
    p.call = call;
    p.a = map(call.a, call.m, call.k, gemm().a.leading(), kRows, width);
    p.b = map(call.b, int64_t{blocks.count} * height, width, width, height, width);
    p.out = map(call.out, call.m, call.n, gemm().out.leading(), 16, device::store_columns(height, 2));
    const int64_t tiles = ceil_div(call.m, kRows) * blocks.band_count;
    const device::Grid grid{std::min<int64_t>(tiles, context.gpu().multiprocessors), device::kHopperThreads,
                            kBesideStages + p.stages * stage_bytes(height, width)};
    device::launch(context, grid, kernel_, p, blocks);
  }

  void (*kernel_)(HopperParameters, TilesView) = nullptr;
  HopperParameters fixed_{};
};

const KernelOf<HopperBlocks> kernel({.name = "cute.hopper_blocks", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
