// Dense blocks on the tensor cores of Ampere and later: the portable GEMM's loop, over one band's blocks.
#include "../band_sums.cuh"
#include "../blocks.h"
#include "../estimate.h"
#include "../requirements.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"

namespace opsmith::sparse {
namespace {

constexpr int kStages = 4;

/// A thread block multiplies so many rows of x that each warp has 32 × 64 sums.
constexpr int rows_for(int side) { return 8192 / side; }
constexpr int stage_bytes(int side) { return (side + rows_for(side)) * side * 2; }

/// With `kDense`, `call.b` is the dense weight. Otherwise it has the packed blocks.
template <class T, int kSide, bool kDense>
__global__ __launch_bounds__(kBandThreads, 2) void multiply_blocks(const __grid_constant__ GemmCall call,
                                                                   const __grid_constant__ TilesView blocks,
                                                                   const device::RowStore<4> store) {
  constexpr int kRows = rows_for(kSide);
  using Sums = BandSums<kSide, kRows, kSide / 32>;
  using Block = device::SharedTile<kSide, kSide>;
  using Inputs = device::SharedTile<kRows, kSide>;
  static_assert(Sums::kStagingBytes <= kStages * stage_bytes(kSide));
  extern __shared__ __align__(128) char shared[];
  const auto block_in = [&](int stage) { return Block{shared + stage * stage_bytes(kSide)}; };
  const auto inputs_in = [&](int stage) { return Inputs{block_in(stage).data + Block::kBytes}; };
  // The bands of one slab of x run together, so that L2 holds it.
  const int64_t top = int64_t{blockIdx.x / blocks.band_count} * kRows;
  device::await_previous_kernel();

  const int band = blocks.longest_first[blockIdx.x % blocks.band_count];
  const int64_t first = blocks.offsets[band];
  Sums sums;
  const auto fetch = [&](int step, int stage) {
    const int left = blocks.lefts[first + step];
    if constexpr (kDense) {
      const bool empty = blocks.masks[first * kSide] == 0;  // a band with no block has an empty one
      block_in(stage).template fetch<kBandThreads>(call.b.at<uint16_t>({}, int64_t{band} * kSide) + left,
                                                   call.b.row_stride, empty ? 0 : kSide, kSide);
    } else {
      block_in(stage).template fetch<kBandThreads>(call.b.at<uint16_t>({}, (first + step) * kSide), kSide,
                                                   kSide, kSide);
    }
    inputs_in(stage).template fetch<kBandThreads>(call.a.at<uint16_t>({}, top) + left, call.a.row_stride,
                                                  call.m - top, call.k - left);
  };
  const auto use = [&](int /*step*/, int stage) {
#pragma unroll
    for (int column = 0; column < kSide; column += 16) {
      uint32_t a[Sums::kSlices][4];
#pragma unroll
      for (int slice = 0; slice < Sums::kSlices; ++slice)
        block_in(stage).read(Sums::unit(slice), column, a[slice]);
#pragma unroll
      for (int group = 0; group < Sums::kGroups; group += 2) {
        uint32_t b[4];
        inputs_in(stage).read(Sums::row(group), column, b);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kSlices; ++i)
          device::mma_sync<T>(sums.values[i / 2][group + i % 2], a[i / 2], b[i % 2], b[i % 2 + 2]);
      }
    }
  };
  device::run_stages<kStages>(static_cast<int>(blocks.offsets[band + 1] - first), fetch, use);
  sums.finish(shared, call, store, top, int64_t{band} * kSide);
}

class Blocks : public BlockPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require_chunks(gemm);
    for (const int side : {64, 32}) {
      for (const auto& [cut, blocks, others] : choices(problem, offers.context(), side))
        offers.add(cut.config(),
                   others + estimate::tiled(problem, gemm, cut, blocks, rows_for(side), 280e12));
    }
  }

  Blocks(const Problem& problem, Planner& planner)
      : BlockPlan(problem, planner),
        kernel_(gemm().a.dtype == DType::float16 ? pick<__half>() : pick<__nv_bfloat16>()) {
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

  void run(const Context& context, const Call& call) const override {
    const int side = cut().height;
    const GemmCall bound = start(context, call);
    const TilesView& view = blocks(context, call);
    const device::Grid grid{ceil_div(bound.m, rows_for(side)) * view.band_count, kBandThreads,
                            kStages * stage_bytes(side)};
    device::launch(context, grid, kernel_, bound, view, device::RowStore<4>(gemm()));
  }

 private:
  using Function = void (*)(GemmCall, TilesView, device::RowStore<4>);

  template <class T>
  Function pick() const {
    if (dense_stride() > 0)
      return cut().height == 32 ? multiply_blocks<T, 32, true> : multiply_blocks<T, 64, true>;
    return cut().height == 32 ? multiply_blocks<T, 32, false> : multiply_blocks<T, 64, false>;
  }

  Function kernel_;
};

const KernelOf<Blocks> kernel({.name = "cute.blocks", .operators = "sparse_linear masked_linear", .rank = 1});

}  // namespace
}  // namespace opsmith::sparse
