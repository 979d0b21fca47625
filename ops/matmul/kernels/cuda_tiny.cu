// Products with a short K, such as huge batches of tiny matrices, which are bound by memory. Each thread
// makes a few rows of one 16-byte column of the output straight from global memory, and L1 does the sharing.
#include "../../common/pack.h"
#include "../portable.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/row_store.cuh"
#include "opsmith/device/vector.h"

namespace opsmith {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kLongestK = 128;

template <class T>
using Store = device::RowStore<16 / sizeof(T)>;

template <class T, int kRows, bool kBByRows>
__global__ __launch_bounds__(kThreads, 1) void tiny_gemm(const __grid_constant__ GemmCall call,
                                                         uint32_t across, uint32_t down,
                                                         const Store<T> store) {
  constexpr int kWidth = 16 / sizeof(T);
  using Chunk = device::Vector<T, kWidth>;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t matrix = index / across / down;
  const int64_t column = int64_t{index % across} * kWidth;
  // A thread's rows are `down` apart, so that neighbouring threads read and write neighbouring rows.
  const int64_t first_row = index / across % down;
  const auto inner = static_cast<uint32_t>(call.inner_batches);
  const BatchIndex batch{matrix / inner, matrix % inner};
  const T* b = call.b.at<T>(batch, 0, column);
  const T* a[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) a[r] = call.a.at<T>(batch, min(first_row + r * down, call.m - 1));
  device::pdl_wait();
  if (matrix >= call.batches) return;

  device::Vector<float, kWidth> acc[kRows] = {};
#pragma unroll 2
  for (int k = 0; k < call.k; k += kWidth) {
    Chunk a_rows[kRows];
    Chunk b_block[kWidth];
#pragma unroll
    for (int r = 0; r < kRows; ++r) a_rows[r] = *reinterpret_cast<const Chunk*>(a[r] + k);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      b_block[i] = *reinterpret_cast<const Chunk*>(kBByRows ? b + (k + i) * call.b.row_stride
                                                            : b + i * call.b.column_stride + k);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const float right = device::widen(kBByRows ? b_block[i] : b_block[j], kBByRows ? j : i);
#pragma unroll
        for (int r = 0; r < kRows; ++r) acc[r].values[j] += device::widen(a_rows[r], i) * right;
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) store(call, batch, first_row + r * down, column, acc[r]);
}

class TinyGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    const DType dtype = gemm.a.dtype;
    require(is_half(dtype) || dtype == DType::float32, gemm.a.argument, " has dtype ", dtype,
            ", not float16, bfloat16 or float32");
    const int width = 16 / size_of(dtype);
    require_short_aligned_runs(gemm, kLongestK);
    require_one_grid(gemm, tile_count(gemm, 1, width));
    const double epilogue = gemm.bare() ? 4 : 30;
    for (const int rows : {1, 4}) {
      const double outputs = static_cast<double>(round_up(gemm.m, rows) * gemm.n * gemm.batches());
      const double per_term = (rows == 1 ? 4.5 : 2.8) * (has_aligned_rows(gemm.b) ? 1 : 2);
      const double instructions = outputs * (static_cast<double>(gemm.k) * per_term + epilogue);
      // With one thread across, its four rows each use half a sector.
      offers.add({{"rows", rows}},
                 Cost{.model = "tiny",
                      .trips = 1 + static_cast<double>(gemm.k * (rows + 1)) / 32,
                      .bytes = problem.bytes() * (rows > 1 && gemm.n == width ? 2.5 : 1),
                      .issue_clocks = instructions / (problem.gpu().multiprocessors * 128)});
    }
  }

  TinyGemm(const Problem& problem, Planner& planner)
      : gemm_(problem), width_(16 / size_of(gemm_.a.dtype)), rows_(planner.config()["rows"] == 1 ? 1 : 4) {
    gemm_.explain(planner);
  }

  void run(const Context& context, const Call& call) const override {
    if (gemm_.a.dtype == DType::float32) return launch<float>(context, call);
    if (gemm_.a.dtype == DType::float16) return launch<__half>(context, call);
    launch<__nv_bfloat16>(context, call);
  }

 private:
  template <class T>
  void launch(const Context& context, const Call& call) const {
    const auto by_rows = rows_ == 1 ? tiny_gemm<T, 1, true> : tiny_gemm<T, 4, true>;
    const auto by_columns = rows_ == 1 ? tiny_gemm<T, 1, false> : tiny_gemm<T, 4, false>;
    device::launch(context, {ceil_div(tile_count(gemm_, rows_, width_), kThreads), kThreads},
                   has_aligned_rows(gemm_.b) ? by_rows : by_columns, gemm_.bind(call),
                   static_cast<uint32_t>(gemm_.n / width_), static_cast<uint32_t>(ceil_div(gemm_.m, rows_)),
                   device::row_store_for<16 / sizeof(T)>(gemm_));
  }

  Gemm gemm_;
  int width_;
  int rows_;
};

const KernelOf<TinyGemm> kernel({.name = "cuda.tiny", .operators = kPlainGemms, .rank = 1});

}  // namespace
}  // namespace opsmith
