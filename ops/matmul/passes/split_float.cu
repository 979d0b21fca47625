#include "../../common/tile_copy.cuh"
#include "opsmith/cuda/launch.h"
#include "split_float.h"

namespace opsmith {
namespace {

using device::FloatSplit;
using Column = TileColumn<uint32_t>;

constexpr int kBlocks = 512;  // for each operand; every block of the second pass reads all their ranges

/// Of the magnitudes that aren't 0, as bits. These sort as the numbers do, with NaN above infinity.
struct alignas(8) Range {
  uint32_t below_least = UINT32_MAX;  ///< less 1, so that 0 wraps round and never counts
  uint32_t most = 0;

  __device__ void add(Range other) {
    below_least = min(below_least, other.below_least);
    most = max(most, other.most);
  }
  __device__ bool lies_in(float low, float high) const {
    return below_least >= __float_as_uint(low) - 1 && most < __float_as_uint(high);
  }

  /// The power of two that takes the largest value as near to float16's largest as it safely can.
  __device__ float scale() const { return __uint_as_float((127 + 15 + 127 - ((most + 0x4000) >> 23)) << 23); }
  /// Halves hold 22 bits of a scaled value down to 2^-14, and 19 at 2^-17. The limits on the largest keep
  /// the product of two scales in range.
  __device__ bool suits_halves() const {
    return most >= __float_as_uint(0x1p-40f) && most < __float_as_uint(0x1p40f) &&
           lies_in(0x1p-17f / scale(), 0x1p40f);
  }
  /// Infinities and NaN would meet zeros in the cross terms, the largest values would round to infinity, and
  /// the low parts of the smallest would lose bits.
  __device__ bool suits_tf32() const { return lies_in(0x1p-110f, 0x1.fp127f); }
};

__device__ Range over_block(Range range, uint32_t (&by_warp)[2][kTileCopyThreads / 32]) {
  range = {__reduce_min_sync(~0U, range.below_least), __reduce_max_sync(~0U, range.most)};
  if (threadIdx.x % 32 == 0) {
    by_warp[0][threadIdx.x / 32] = range.below_least;
    by_warp[1][threadIdx.x / 32] = range.most;
  }
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kTileCopyThreads / 32; ++warp) range.add({by_warp[0][warp], by_warp[1][warp]});
  return range;
}

__global__ void __launch_bounds__(kTileCopyThreads, 5)
    find_ranges(const __grid_constant__ TileJobs jobs, Range* ranges) {
  __shared__ uint32_t by_warp[2][kTileCopyThreads / 32];
  device::pdl_wait();
  Range range;
  for_each_column<uint32_t, false>(jobs, [&](const TileJob& /*job*/, const Column& mine) {
#pragma unroll
    for (const uint32_t bits : mine.values) range.add({(bits & INT32_MAX) - 1, bits & INT32_MAX});
  });
  range = over_block(range, by_warp);
  if (threadIdx.x == 0) ranges[blockIdx.x] = range;
}

__device__ float round_to_tf32(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

/// A tile's columns are written whole, zeros included, since the GEMM reads them whole.
template <class Part, class Split>
__device__ void write_parts(const TileJob& job, const Column& mine, const Split& split) {
  constexpr int kRun = 128 / sizeof(Part);
  Part* to = reinterpret_cast<Part*>(static_cast<float*>(job.to) + mine.row_offset) + 2 * mine.first_column +
             mine.column + mine.column / kRun * kRun;
#pragma unroll
  for (int i = 0; i < Column::kCount; ++i, to += Column::kStep * job.to_row_stride * (kRun / 32)) {
    if (i * Column::kStep < mine.rows_left) split(__uint_as_float(mine.values[i]), to[0], to[kRun]);
  }
}

__global__ void __launch_bounds__(kTileCopyThreads, 4)
    split_floats(const __grid_constant__ TileJobs jobs, const Range* ranges, FloatSplit* verdict,
                 bool allows_halves) {
  __shared__ uint32_t by_warp[2][2][kTileCopyThreads / 32];
  device::pdl_wait();
  Range a, b;
#pragma unroll
  for (uint32_t i = threadIdx.x; i < kBlocks; i += kTileCopyThreads) {
    if (i < jobs.each[0].blocks) a.add(ranges[i]);
    if (i < jobs.each[1].blocks) b.add(ranges[jobs.each[0].blocks + i]);
  }
  a = over_block(a, by_warp[0]);
  b = over_block(b, by_warp[1]);
  using Route = FloatSplit::Route;
  const Route route = allows_halves && a.suits_halves() && b.suits_halves() ? Route::halves
                      : a.suits_tf32() && b.suits_tf32()                    ? Route::tf32
                                                                            : Route::none;
  if (blockIdx.x == 0 && threadIdx.x == 0) *verdict = {route, 1 / (a.scale() * b.scale())};

  const float scale = jobs.serves_second() ? b.scale() : a.scale();
  for_each_column<uint32_t>(jobs, [&](const TileJob& job, const Column& mine) {
    if (route == Route::halves) {
      return write_parts<__half>(job, mine, [&](float x, __half& high, __half& low) {
        const __half rounded = __float2half(x * scale);
        high = rounded;
        low = __float2half((x * scale - __half2float(rounded)) * FloatSplit::kLowScale);
      });
    }
    write_parts<float>(job, mine, [](float x, float& high, float& low) {
      high = round_to_tf32(x);
      low = round_to_tf32(x - round_to_tf32(x));
    });
  });
}

}  // namespace

void SplitFloatPass::reserve(Planner& planner) {
  ranges_ = planner.reserve(2 * kBlocks * sizeof(Range));
  verdict_ = planner.reserve(sizeof(FloatSplit));
}

const FloatSplit* SplitFloatPass::run(const Context& context, const Packing& a, const Packing& b,
                                      GemmCall& call, bool allows_halves) const {
  const TileJobs jobs{{{a.copy_for(context, call.a), kBlocks}, {b.copy_for(context, call.b), kBlocks}}};
  const device::Grid grid{jobs.blocks(), kTileCopyThreads};
  auto* verdict = context.scratch<FloatSplit>(verdict_);
  device::launch(context, grid, find_ranges, jobs, context.scratch<Range>(ranges_));
  device::launch(context, grid, split_floats, jobs, context.scratch<Range>(ranges_), verdict, allows_halves);
  return verdict;
}

}  // namespace opsmith
