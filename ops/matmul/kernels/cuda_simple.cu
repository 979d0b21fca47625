// The baseline on a GPU: every dtype, layout and epilogue, written to be plainly right.
#include "../estimate.h"
#include "../portable.h"
#include "opsmith/cuda/launch.h"

namespace opsmith {
namespace {

constexpr int kTile = 32;
constexpr int kRowsPerThread = 4;
constexpr int kThreads = kTile * kTile / kRowsPerThread;

/// Loads a tile with zeros beyond the edges. Lanes run along the dimension that is closer in memory.
template <class A>
__device__ void load_tile(A (&tile)[kTile][kTile + 1], const MatrixView& x, BatchIndex batch, int64_t row,
                          int64_t column, int64_t rows, int64_t columns) {
  for (int i = threadIdx.x; i < kTile * kTile; i += kThreads) {
    const int r = x.row_stride == 1 ? i % kTile : i / kTile;
    const int c = x.row_stride == 1 ? i / kTile : i % kTile;
    tile[r][c] = row + r < rows && column + c < columns ? x.load<A>(batch, row + r, column + c) : A{};
  }
}

template <class A>
__device__ void sum_tile(const GemmCall& call, const MatrixView& right, const TileOrigin& at,
                         A (&acc)[kRowsPerThread]) {
  __shared__ A a[kTile][kTile + 1];
  __shared__ A b[kTile][kTile + 1];
  for (int64_t k = 0; k < call.k; k += kTile) {
    __syncthreads();
    load_tile(a, call.a, at.batch, at.row, k, call.m, call.k);
    load_tile(b, right, at.batch, k, at.column, call.k, call.n);
    __syncthreads();
    // Each tile's terms are summed on their own first, which keeps long sums accurate.
    A run[kRowsPerThread] = {};
#pragma unroll 8
    for (int i = 0; i < kTile; ++i) {
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) {
        run[r] = run[r] + a[threadIdx.x / kTile * kRowsPerThread + r][i] * b[i][threadIdx.x % kTile];
      }
    }
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) acc[r] = acc[r] + run[r];
  }
}

template <class A>
__global__ __launch_bounds__(kThreads) void simple_gemm(const __grid_constant__ GemmCall call) {
  const TileOrigin at(call, blockIdx.x, kTile, kTile);
  A acc[kRowsPerThread] = {};
  A up_acc[kRowsPerThread] = {};
  device::pdl_wait();
  sum_tile(call, call.b, at, acc);
  if constexpr (std::is_floating_point_v<A>) {
    if (call.gated) sum_tile(call, call.up, at, up_acc);
  }
  const int64_t column = at.column + threadIdx.x % kTile;
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int64_t row = at.row + threadIdx.x / kTile * kRowsPerThread + r;
    if (row < call.m && column < call.n) call.finish(at.batch, row, column, acc[r], up_acc[r]);
  }
}

class SimpleGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(tile_count(gemm, kTile, kTile) <= INT32_MAX, "it would need ", tile_count(gemm, kTile, kTile),
            " blocks");
    Cost cost = estimate::tiled("simple", problem, gemm, kTile, kTile, 4e12);
    cost.passes = 4.0 * static_cast<double>(gemm.slices());
    offers.add({}, cost);
  }

  SimpleGemm(const Problem& problem, Planner& planner) : gemm_(problem) { gemm_.explain(planner); }

  void run(const Context& context, const Call& call) const override {
    const device::Grid grid{tile_count(gemm_, kTile, kTile) / gemm_.slices(), kThreads};
    visit(gemm_.a.dtype, [&]<class T>(std::type_identity<T>) {
      for (int64_t slice = 0; slice < gemm_.slices(); ++slice) {
        device::launch(context, grid, simple_gemm<Accumulator<T>>, gemm_.bind(call, slice));
      }
    });
  }

 private:
  Gemm gemm_;
};

const KernelOf<SimpleGemm> kernel(
    {.name = "cuda.simple", .operators = kAllGemms, .rank = 9, .baseline = true});

}  // namespace
}  // namespace opsmith
