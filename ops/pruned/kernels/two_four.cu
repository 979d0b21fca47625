// 2:4 on the sparse tensor cores of Ampere and later. With few rows of x, its gain is that half of the
// weight is never read.
#include "../band_sums.cuh"
#include "../estimate.h"
#include "../requirements.h"
#include "../two_four.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"

namespace opsmith::sparse {
namespace {

constexpr int kHeight = PlacesView::kSide;
constexpr int kWidth = PlacesView::kWholeColumns;
using Values = device::SharedTile<kHeight, kWidth / 2>;
constexpr int kPlacesBytes = 2 * PlacesView::kTileBytes;

constexpr int stages_for(int rows) { return rows == 16 ? 7 : 3; }
constexpr int stage_bytes(int rows) { return Values::kBytes + kPlacesBytes + rows * kWidth * 2; }

template <class T, int kRows>
__global__ __launch_bounds__(kBandThreads, 2) void multiply_two_four(const __grid_constant__ GemmCall call,
                                                                     const PlacesView places,
                                                                     const device::RowStore<4> store) {
  using Sums = BandSums<kHeight, kRows, kRows == 16 ? 4 : 2>;
  using Inputs = device::SharedTile<kRows, kWidth>;
  static_assert(Sums::kStagingBytes <= stages_for(kRows) * stage_bytes(kRows));
  extern __shared__ __align__(128) char shared[];
  const auto values_in = [&](int stage) { return Values{shared + stage * stage_bytes(kRows)}; };
  const auto places_in = [&](int stage) { return values_in(stage).data + Values::kBytes; };
  const auto inputs_in = [&](int stage) { return Inputs{places_in(stage) + kPlacesBytes}; };
  const auto bands = static_cast<uint32_t>(ceil_div(call.n, kHeight));
  const int64_t top = int64_t{blockIdx.x / bands} * kRows;
  const int64_t band = blockIdx.x % bands;
  const int64_t first_unit = band * kHeight;
  device::await_previous_kernel();

  Sums sums;
  const auto fetch = [&](int step, int stage) {
    const int64_t left = int64_t{step} * kWidth;
    values_in(stage).template fetch<kBandThreads>(call.b.at<uint16_t>({}, first_unit) + left / 2,
                                                  call.b.row_stride, call.n - first_unit,
                                                  call.b.row_stride - left / 2);
    inputs_in(stage).template fetch<kBandThreads>(call.a.at<uint16_t>({}, top) + left, call.a.row_stride,
                                                  call.m - top, call.k - left);
    if (threadIdx.x >= kPlacesBytes / 16) return;
    const uint32_t* words = places.words + places.first_word(band, 2 * step + threadIdx.x / 32);
    cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(reinterpret_cast<const uint4*>(words)[threadIdx.x % 32],
                                                 reinterpret_cast<uint4*>(places_in(stage))[threadIdx.x]);
  };
  const auto use = [&](int /*step*/, int stage) {
    const auto* own = reinterpret_cast<const uint32_t*>(places_in(stage)) + threadIdx.x % 32;
#pragma unroll
    for (int column = 0; column < kWidth; column += 32) {
      uint32_t a[Sums::kSlices][4];
#pragma unroll
      for (int slice = 0; slice < Sums::kSlices; ++slice)
        values_in(stage).read(Sums::unit(slice), column / 2, a[slice]);
#pragma unroll
      for (int group = 0; group < Sums::kGroups; group += 2) {
        uint32_t near[4], far[4];
        inputs_in(stage).read(Sums::row(group), column, near);
        inputs_in(stage).read(Sums::row(group), column + 16, far);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kSlices; ++i) {
          const uint32_t b[] = {near[i % 2], near[i % 2 + 2], far[i % 2], far[i % 2 + 2]};
          const uint32_t word = own[column / 64 * PlacesView::kWordsInTile + 2 * Sums::unit(i / 2)];
          auto& four = sums.values[i / 2][group + i % 2];
          column % 64 == 0 ? device::mma_sync_two_four<T, 0>(four, a[i / 2], b, word)
                           : device::mma_sync_two_four<T, 1>(four, a[i / 2], b, word);
        }
      }
    }
  };
  device::run_stages<stages_for(kRows)>(static_cast<int>(ceil_div(call.k, kWidth)), fetch, use);
  sums.finish(shared, call, store, top, first_unit);
}

class TwoFour : public TwoFourPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require_chunks(gemm);
    const double others = other_seconds(problem, offers.context());
    // A tile takes the traffic and the instructions of a dense one of half the width.
    const Cut halved{kHeight, kWidth / 2};
    const int64_t tiles = ceil_div(gemm.n, kHeight) * ceil_div(gemm.k, kWidth);
    for (const int rows : {16, 64}) {
      const double more_of_x = static_cast<double>(tiles * gemm.m) * kWidth / estimate::kL2BytesPerSecond;
      offers.add({{"rows", rows}},
                 others + more_of_x + estimate::tiled(problem, gemm, halved, tiles, rows, 250e12));
    }
  }

  TwoFour(const Problem& problem, Planner& planner)
      : TwoFourPlan(problem, planner),
        rows_(planner.config()["rows"] == 16 ? 16 : 64),
        kernel_(gemm().a.dtype == DType::float16 ? pick<__half>() : pick<__nv_bfloat16>()) {
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

 private:
  using Function = void (*)(GemmCall, PlacesView, device::RowStore<4>);

  template <class T>
  Function pick() const {
    return rows_ == 16 ? multiply_two_four<T, 16> : multiply_two_four<T, 64>;
  }

  void multiply(const Context& context, const GemmCall& call, const PlacesView& places) const override {
    const device::Grid grid{ceil_div(call.m, rows_) * ceil_div(call.n, kHeight), kBandThreads,
                            stages_for(rows_) * stage_bytes(rows_)};
    device::launch(context, grid, kernel_, call, places, device::RowStore<4>(gemm()));
  }

  int rows_;
  Function kernel_;
};

const KernelOf<TwoFour> kernel({.name = "cute.two_four", .operators = "sparse_linear", .rank = 2});

}  // namespace
}  // namespace opsmith::sparse
