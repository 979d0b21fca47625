// Half-precision products with a short K, such as large batches of small matrices, which are bound by memory.
// Each warp computes one square tile, loading straight from global memory into MMA registers. K and the
// tile's columns are permuted, so that each thread's loads and stores are contiguous.
#include "../../common/pack.h"
#include "../portable.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/row_store.cuh"
#include "opsmith/device/fast_divmod.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/vector.h"

namespace opsmith {
namespace {

constexpr int kWarps = 4;
constexpr int64_t kLongestK = 256;

struct Tiles {
  device::FastDivmod across, down, inner_batches;
  uint32_t count;
};

template <int kCount>
using Pairs = device::Vector<uint32_t, kCount / 2>;

template <int kCount, class T>
__device__ Pairs<kCount> load_if(bool inside, const T* first) {
  return inside ? *reinterpret_cast<const Pairs<kCount>*>(first) : Pairs<kCount>{};
}

/// Of each kSize terms, thread (g, t) of `mma_sync` holds run t of a's rows 8i + g, and of b's columns
/// kColumns · g + j. So it ends with run t of the sums in each of those rows.
template <class T, int kSize, bool kBByRows>
__global__ __launch_bounds__(kWarps * 32,
                             kSize == 16 ? 10 : 4) void small_gemm(const __grid_constant__ GemmCall call,
                                                                   const Tiles tiles,
                                                                   const device::RowStore<kSize / 4> store) {
  constexpr int kRun = kSize / 4;
  constexpr int kRows = kSize / 8;
  constexpr int kColumns = kSize / 8;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const uint32_t index = blockIdx.x * kWarps + threadIdx.x / 32;
  const auto [tile_row, tile_n] = tiles.across.divmod(min(index, tiles.count - 1));
  const auto [matrix, tile_m] = tiles.down.divmod(tile_row);
  const auto [outer, inner] = tiles.inner_batches.divmod(matrix);
  const BatchIndex batch{outer, inner};
  const int64_t first_row = int64_t{tile_m} * kSize + g;
  const int64_t first_column = int64_t{tile_n} * kSize;

  // Out-of-bounds rows and columns are clamped.
  const T* a[kRows];
  const T* b[kColumns];
#pragma unroll
  for (int i = 0; i < kRows; ++i) a[i] = call.a.at<T>(batch, min(first_row + 8 * i, call.m - 1));
#pragma unroll
  for (int j = 0; j < kColumns; ++j)
    b[j] = call.b.at<T>(batch, 0, min(first_column + kColumns * g + j, call.n - (kBByRows ? kColumns : 1)));
  const int depth = static_cast<int>(call.k);
  device::pdl_wait();
  if (index >= tiles.count) return;

  float acc[kRows / 2][kColumns][4] = {};
#pragma unroll 1
  for (int start = 0; start < depth; start += kSize) {
    const int k = start + kRun * t;
    Pairs<kRun> left[kRows];
    Pairs<kRun> right[kColumns];
#pragma unroll
    for (int i = 0; i < kRows; ++i) left[i] = load_if<kRun>(k < depth, a[i] + k);
    Pairs<kColumns> b_rows[kRun];
#pragma unroll
    for (int i = 0; i < (kBByRows ? kRun : kColumns); ++i) {
      if constexpr (kBByRows) {
        b_rows[i] = load_if<kColumns>(k < depth, b[0] + (k + i) * call.b.row_stride);
      } else {
        right[i] = load_if<kRun>(k < depth, b[i] + k);
      }
    }
    __syncwarp();  // or ptxas saves registers by waiting for the loads one at a time
    if constexpr (kBByRows) {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          right[j].values[i / 2] =
              __byte_perm(b_rows[i].values[j / 2], b_rows[i + 1].values[j / 2], j % 2 ? 0x7632 : 0x5410);
        }
      }
    }
#pragma unroll
    for (int at = 0; at < kRun / 2; at += 2) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        const uint32_t* top = left[i].values + at;
        const uint32_t* bottom = left[i + 1].values + at;
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          device::mma_sync<T>(acc[i / 2][j], {top[0], bottom[0], top[1], bottom[1]}, right[j].values[at],
                              right[j].values[at + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    device::Vector<float, kRun> run;
#pragma unroll
    for (int c = 0; c < kRun; ++c) run.values[c] = acc[i / 2][c % kColumns][i % 2 * 2 + c / kColumns];
    store(call, batch, first_row + 8 * i, first_column + kRun * t, run);
  }
}

class SmallGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(is_half(gemm.a.dtype), gemm.a.argument, " has dtype ", gemm.a.dtype, ", not float16 or bfloat16");
    require_short_aligned_runs(gemm, kLongestK);
    require_one_grid(gemm, tile_count(gemm, 16, 16));
    for (const int size : {16, 32}) {
      const double steps = static_cast<double>(ceil_div(gemm.k, size));
      const double tiles = static_cast<double>(tile_count(gemm, size, size));
      const double tile_clocks = size * size / 256.0 * (45 * steps + (gemm.bare() ? 10 : 90));
      offers.add({{"tile", size}}, Cost{.model = "small",
                                        .trips = steps,
                                        .bytes = problem.bytes(),
                                        .issue_clocks = tiles * tile_clocks / problem.gpu().multiprocessors});
    }
  }

  SmallGemm(const Problem& problem, Planner& planner)
      : gemm_(problem),
        size_(planner.config()["tile"] == 16 ? 16 : 32),
        b_by_rows_(has_aligned_rows(gemm_.b)) {
    tiles_ = {.across = device::FastDivmod(ceil_div(gemm_.n, size_)),
              .down = device::FastDivmod(ceil_div(gemm_.m, size_)),
              .inner_batches = device::FastDivmod(gemm_.batch.size() > 0 ? gemm_.batch[-1] : 1),
              .count = static_cast<uint32_t>(tile_count(gemm_, size_, size_))};
    gemm_.explain(planner);
    planner.uses_tensor_cores();
  }

  void run(const Context& context, const Call& call) const override {
    size_ == 16 ? launch<16>(context, call) : launch<32>(context, call);
  }

 private:
  template <int kSize>
  void launch(const Context& context, const Call& call) const {
    const auto kernel = visit_half(gemm_.a.dtype, [&]<class T>(T) {
      return b_by_rows_ ? small_gemm<T, kSize, true> : small_gemm<T, kSize, false>;
    });
    device::launch(context, {ceil_div(tiles_.count, kWarps), kWarps * 32}, kernel, gemm_.bind(call), tiles_,
                   device::row_store_for<kSize / 4>(gemm_));
  }

  Gemm gemm_;
  int size_;
  bool b_by_rows_;
  Tiles tiles_{};
};

const KernelOf<SmallGemm> kernel({.name = "cute.small", .operators = kPlainGemms, .rank = 1});

}  // namespace
}  // namespace opsmith
