// Block-sparse GEMM for Ampere and later: a cp.async mainloop over the blocks of one row block.
#include "../blocks.h"
#include "../estimate.h"
#include "../requirements.h"
#include "../transposed_accumulators.cuh"
#include "opsmith/cuda/launch.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"

namespace opsmith::sparse {
namespace {

constexpr int kStages = 4;

/// The M tile is sized so that each warp has 32 × 64 accumulators.
constexpr int rows_for(int side) { return 8192 / side; }
constexpr int stage_bytes(int side) { return (side + rows_for(side)) * side * 2; }

/// With `kDense`, `call.b` is the dense weight. Otherwise it has the packed blocks.
template <class T, int kSide, bool kDense>
__global__ __launch_bounds__(kBlockThreads, 2) void multiply_blocks(const __grid_constant__ GemmCall call,
                                                                    const __grid_constant__ TilesView blocks,
                                                                    const device::RowStore<4> store) {
  constexpr int kRows = rows_for(kSide);
  using Acc = TransposedAccumulators<kSide, kRows, kSide / 32>;
  using Block = device::SharedTile<kSide, kSide>;
  using Inputs = device::SharedTile<kRows, kSide>;
  static_assert(Acc::kStagingBytes <= kStages * stage_bytes(kSide));
  extern __shared__ __align__(128) char shared[];
  const auto block_in = [&](int stage) { return Block{shared + stage * stage_bytes(kSide)}; };
  const auto inputs_in = [&](int stage) { return Inputs{block_in(stage).data + Block::kBytes}; };
  // The row blocks of one M tile of x run together, so that L2 holds it.
  const int64_t first_row = int64_t{blockIdx.x / blocks.row_block_count} * kRows;
  device::pdl_wait();

  const int row_block = blocks.longest_first[blockIdx.x % blocks.row_block_count];
  const int64_t first = blocks.offsets[row_block];
  Acc acc;
  const auto fetch = [&](int step, int stage) {
    const int first_column = blocks.column_offsets[first + step];
    if constexpr (kDense) {
      const bool empty = blocks.masks[first * kSide] == 0;  // a row block with no block has an empty one
      block_in(stage).template load_async<kBlockThreads>(
          call.b.at<uint16_t>({}, int64_t{row_block} * kSide) + first_column, call.b.row_stride,
          empty ? 0 : kSide, kSide);
    } else {
      block_in(stage).template load_async<kBlockThreads>(call.b.at<uint16_t>({}, (first + step) * kSide),
                                                         kSide, kSide, kSide);
    }
    inputs_in(stage).template load_async<kBlockThreads>(call.a.at<uint16_t>({}, first_row) + first_column,
                                                        call.a.row_stride, call.m - first_row,
                                                        call.k - first_column);
  };
  const auto use = [&](int /*step*/, int stage) {
#pragma unroll
    for (int column = 0; column < kSide; column += 16) {
      uint32_t a[Acc::kSlices][4];
#pragma unroll
      for (int slice = 0; slice < Acc::kSlices; ++slice)
        block_in(stage).ldmatrix(Acc::feature(slice), column, a[slice]);
#pragma unroll
      for (int group = 0; group < Acc::kGroups; group += 2) {
        uint32_t b[4];
        inputs_in(stage).ldmatrix(Acc::row(group), column, b);
#pragma unroll
        for (int i = 0; i < 2 * Acc::kSlices; ++i)
          device::mma_sync<T>(acc.values[i / 2][group + i % 2], a[i / 2], b[i % 2], b[i % 2 + 2]);
      }
    }
  };
  device::multistage_mainloop<kStages>(static_cast<int>(blocks.offsets[row_block + 1] - first), fetch, use);
  acc.finish(shared, call, store, first_row, int64_t{row_block} * kSide);
}

class Blocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require_chunks(gemm);
    for (const int side : {64, 32}) {
      for (const auto& [tiling, blocks, others] : choices(problem, offers.context(), side))
        offers.add(tiling.config(),
                   others + estimate::tiled(problem, gemm, tiling, blocks, rows_for(side), 280e12));
    }
  }

  Blocks(const Problem& problem, Planner& planner) : BlockPlan(problem, planner) {
    kernel_ = visit_half(gemm().a.dtype, [&]<class T>(T) {
      if (dense_stride() > 0)
        return tiling().height == 32 ? multiply_blocks<T, 32, true> : multiply_blocks<T, 64, true>;
      return tiling().height == 32 ? multiply_blocks<T, 32, false> : multiply_blocks<T, 64, false>;
    });
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    const int side = tiling().height;
    const GemmCall bound = start(context, call);
    const TilesView& view = blocks(context, call);
    const device::Grid grid{ceil_div(bound.m, rows_for(side)) * view.row_block_count, kBlockThreads,
                            kStages * stage_bytes(side)};
    device::launch(context, grid, kernel_, bound, view, device::row_store_for<4>(gemm()));
  }

 private:
  void (*kernel_)(GemmCall, TilesView, device::RowStore<4>);
};

const KernelOf<Blocks> kernel({.name = "cute.blocks", .operators = "sparse_linear masked_linear", .rank = 1});

}  // namespace
}  // namespace opsmith::sparse
