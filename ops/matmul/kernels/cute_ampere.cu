// The tensor-core GEMM for Ampere and later: a multistage cp.async pipeline, ldmatrix and mma.sync.
#include "../../common/operand_tile.cuh"
#include "../../common/pack.h"
#include "../estimate.h"
#include "../portable.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/row_store.cuh"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/vector.h"

namespace opsmith {
namespace {

constexpr int kTile = 128;
constexpr int kTileK = 32;
constexpr int kStages = 4;
constexpr int kThreads = 256;  // 2 × 4 warps, each with 64 × 32 accumulators
constexpr int kOperandBytes = kTile * kTileK * 2;
constexpr int kStagingPitch = kTile + 8;
constexpr int kSharedBytes = std::max(kStages * 2 * kOperandBytes, kTile * kStagingPitch * 4);

template <bool kAlongK>
using Tile = OperandTile<uint16_t, kTile, kThreads, kAlongK>;

template <class T, bool kAAlongK, bool kBAlongK>
__global__ __launch_bounds__(kThreads, 2) void ampere_gemm(const __grid_constant__ GemmCall call,
                                                           const device::RowStore<4> store) {
  extern __shared__ __align__(128) char shared[];
  const TileOrigin at(call, blockIdx.x, kTile, kTile);
  const Tile<kAAlongK> a{call.a.at<uint16_t>(at.batch, at.row, 0),
                         kAAlongK ? call.a.row_stride : call.a.column_stride,
                         static_cast<int>(min(call.m - at.row, int64_t{kTile}))};
  const Tile<kBAlongK> b{call.b.at<uint16_t>(at.batch, 0, at.column),
                         kBAlongK ? call.b.column_stride : call.b.row_stride,
                         static_cast<int>(min(call.n - at.column, int64_t{kTile}))};
  const int warp_row = threadIdx.x / 128 * 64;
  const int warp_column = threadIdx.x / 32 % 4 * 32;
  const auto stage_of = [&](int64_t k) {
    return shared + static_cast<uint64_t>(k) / kTileK % kStages * 2 * kOperandBytes;
  };
  const auto fetch = [&](int64_t k) {
    if (k < call.k) {
      a.fetch(stage_of(k), k, call.k);
      b.fetch(stage_of(k) + kOperandBytes, k, call.k);
    }
    cute::cp_async_fence();
  };
  device::pdl_wait();

  float acc[4][4][4] = {};
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kTileK);
#pragma unroll 1
  for (int64_t k = 0; k < call.k; k += kTileK) {
    cute::cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(k + (kStages - 1) * kTileK);  // into the stage that every warp has just finished with
#pragma unroll
    for (int step = 0; step < kTileK; step += 16) {
      uint32_t right[2][4];
#pragma unroll
      for (int j = 0; j < 2; ++j) b.read(stage_of(k) + kOperandBytes, warp_column + 16 * j, step, right[j]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t left[4];
        a.read(stage_of(k), warp_row + 16 * i, step, left);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          device::mma_sync<T>(acc[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
      }
    }
  }

  // The accumulators go through shared memory, so that each thread stores four adjacent elements of a row.
  auto* staged = reinterpret_cast<float (*)[kStagingPitch]>(shared);
  __syncthreads();
#pragma unroll
  for (int index = 0; index < 4 * 4 * 2; ++index) {
    const int i = index / 8;
    const int j = index / 2 % 4;
    const int half = index % 2;
    float* pair = &staged[warp_row + 16 * i + 8 * half + threadIdx.x % 32 / 4]
                         [warp_column + 8 * j + threadIdx.x % 4 * 2];
    *reinterpret_cast<float2*>(pair) = {acc[i][j][2 * half], acc[i][j][2 * half + 1]};
  }
  __syncthreads();
  const int column = threadIdx.x % 32 * 4;
#pragma unroll 1
  for (int row = threadIdx.x / 32; row < a.extent; row += kThreads / 32) {
    const auto four = reinterpret_cast<const device::Vector<float, 4>&>(staged[row][column]);
    store(call, at.batch, at.row + row, at.column + column, four);
  }
}

constexpr Packing::Rule kRule{.whole_chunks = true};

class AmpereGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(is_half(gemm.a.dtype), gemm.a.argument, " has dtype ", gemm.a.dtype, ", not float16 or bfloat16");
    require_one_grid(gemm, tile_count(gemm, kTile, kTile));
    Cost cost = estimate::tiled("ampere", problem, gemm, kTile, kTile, 240e12);
    for (const Matrix& operand : {gemm.a, gemm.b})
      cost.add_pass(Packing(operand, gemm.batch, kRule).traffic());
    offers.add({}, cost);
  }

  AmpereGemm(const Problem& problem, Planner& planner)
      : gemm_(problem),
        a_(gemm_.a, gemm_.batch, kRule),
        b_(gemm_.b, gemm_.batch, kRule),
        store_(device::row_store_for<4>(gemm_)) {
    kernel_ = visit_half(gemm_.a.dtype, [&]<class T>(T) {
      if (a_.by_rows()) return b_.by_rows() ? ampere_gemm<T, true, false> : ampere_gemm<T, true, true>;
      return b_.by_rows() ? ampere_gemm<T, false, false> : ampere_gemm<T, false, true>;
    });
    gemm_.explain(planner);
    a_.reserve(planner);
    b_.reserve(planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    GemmCall bound = gemm_.bind(call);
    a_.run_with(context, bound.a, b_, bound.b);
    device::launch(context, {tile_count(gemm_, kTile, kTile), kThreads, kSharedBytes}, kernel_, bound,
                   store_);
  }

 private:
  Gemm gemm_;
  Packing a_, b_;
  device::RowStore<4> store_;
  void (*kernel_)(GemmCall, device::RowStore<4>);
};

const KernelOf<AmpereGemm> kernel({.name = "cute.ampere", .operators = kPlainGemms, .rank = 2});

}  // namespace
}  // namespace opsmith
