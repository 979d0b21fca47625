#include <algorithm>

#include "copy.h"
#include "opsmith/cuda/launch.h"

namespace opsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;
constexpr int kTile = TileCopy::kTile;
constexpr int kSplitRun = TileCopy::kSplitRun;
constexpr int kMinToTranspose = 16;  // a thinner matrix leaves most of a tile's threads idle
constexpr int64_t kMaxBlocks = 1 << 20;

template <class Word>
__global__ void __launch_bounds__(kThreads)
    copy_vectors(const __grid_constant__ StridedIndexer<2> indexer, int64_t steps, int element_bytes,
                 const char* from, char* to) {
  constexpr int64_t kPerBlock = kThreads * kUnroll;
  device::pdl_wait();
  for (int64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < steps; first += gridDim.x * kPerBlock) {
    Word words[kUnroll];
    int64_t offsets[kUnroll][2];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      indexer.locate(min(first + i * kThreads, steps - 1), offsets[i]);
      words[i] = *reinterpret_cast<const Word*>(from + offsets[i][1] * element_bytes);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < steps)
        *reinterpret_cast<Word*>(to + offsets[i][0] * element_bytes) = words[i];
    }
  }
}

struct TileJob : TileCopy {
  uint32_t tiles_across, tiles_down, tiles, blocks;
};

/// The blocks of one launch serve the first job and then the second.
struct TileJobs {
  TileJob each[2];
};

TileJob job_for(const TileCopy& copy) {
  const auto across = static_cast<uint32_t>(ceil_div(copy.columns, kTile));
  const auto down = static_cast<uint32_t>(ceil_div(copy.rows, kTile));
  const auto tiles = static_cast<uint32_t>(across * down * copy.batch.steps());
  return {copy, across, down, tiles,
          copy.unsplittable ? std::min<uint32_t>(tiles, TileCopy::kMaxSplitBlocks) : tiles};
}

__device__ float round_to_tf32(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

/// Infinities and NaN would meet zeros in the cross terms, the largest values would round to infinity, and
/// the low parts of the smallest would lose bits.
__device__ bool survives_splitting(float x) {
  return x == 0 || (fabsf(x) >= 0x1p-110f && fabsf(x) < 0x1.fp127f);
}

template <class Bits, bool kSplit>
__global__ void __launch_bounds__(kThreads, sizeof(Bits) <= 4 ? 5 : 2)
    copy_tile(const __grid_constant__ TileJobs jobs) {
  constexpr int kStep = kThreads / kTile;
  constexpr int kPerThread = kTile / kStep;
  __shared__ Bits staging[kTile][kTile + (sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1)];
  const bool second = blockIdx.x >= jobs.each[0].blocks;
  const TileJob& job = jobs.each[second];
  const uint32_t block = blockIdx.x - (second ? jobs.each[0].blocks : 0);
  const int fast = threadIdx.x % kTile;
  const int slow = threadIdx.x / kTile;
  const bool transposes = job.from_column_stride != 1 && job.from_row_stride == 1;
  bool any_unsplittable = false;
  device::pdl_wait();

  for (uint32_t tile = block; tile < job.tiles; tile += job.blocks) {
    int64_t matrix[2];
    job.batch.locate(tile / job.tiles_across / job.tiles_down, matrix);
    const int64_t row = int64_t{tile / job.tiles_across % job.tiles_down} * kTile;
    const int64_t column = int64_t{tile % job.tiles_across} * kTile;
    const int rows = static_cast<int>(min(job.rows - row, int64_t{kTile}));
    const int columns = static_cast<int>(min(job.columns - column, int64_t{kTile}));

    const Bits* from = static_cast<const Bits*>(job.from) + matrix[1] +
                       (row + (transposes ? fast : slow)) * job.from_row_stride +
                       (column + (transposes ? slow : fast)) * job.from_column_stride;
    const int64_t from_step = kStep * (transposes ? job.from_column_stride : job.from_row_stride);
    const int slow_end = fast < (transposes ? rows : columns) ? (transposes ? columns : rows) : 0;
    Bits held[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) held[i] = slow + i * kStep < slow_end ? from[i * from_step] : Bits{};
    if (transposes) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) staging[fast][slow + i * kStep] = held[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) held[i] = staging[slow + i * kStep][fast];
    }

    // A split run is written whole, zeros included, since the GEMM reads it whole.
    const int64_t to_column = kSplit ? 2 * column + fast + fast / kSplitRun * kSplitRun : column + fast;
    const int row_end = (kSplit ? fast / kSplitRun * kSplitRun : fast) < columns ? rows : 0;
    Bits* to = static_cast<Bits*>(job.to) + matrix[0] + (row + slow) * job.to_row_stride + to_column;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, to += kStep * job.to_row_stride) {
      if (slow + i * kStep >= row_end) break;
      if constexpr (kSplit) {
        any_unsplittable |= !survives_splitting(held[i]);
        to[0] = round_to_tf32(held[i]);
        to[kSplitRun] = round_to_tf32(held[i] - round_to_tf32(held[i]));
      } else {
        *to = held[i];
      }
    }
  }
  if constexpr (kSplit) {
    const int any = __syncthreads_or(any_unsplittable);
    if (threadIdx.x == 0) job.unsplittable[block] = any;
  }
}

template <class Function>
void visit_word(int bytes, Function&& function) {
  if (bytes == 1) return function(uint8_t{});
  if (bytes == 2) return function(uint16_t{});
  if (bytes == 4) return function(uint32_t{});
  if (bytes == 8) return function(uint64_t{});
  function(uint4{});
}

}  // namespace

void copy_tiles(const Context& context, int element_bytes, const TileCopy& first, const TileCopy& second) {
  const TileJobs jobs{{job_for(first), job_for(second)}};
  const device::Grid grid{int64_t{jobs.each[0].blocks} + jobs.each[1].blocks, kThreads};
  if (first.unsplittable || second.unsplittable)
    return device::launch(context, grid, copy_tile<float, true>, jobs);
  visit_word(element_bytes, [&]<class Word>(Word) {
    if constexpr (sizeof(Word) <= 8) device::launch(context, grid, copy_tile<Word, false>, jobs);
  });
}

StridedCopy::StridedCopy(const Layout& from, const Layout& to)
    : indexer_(from.shape, {to.strides, from.strides}), element_bytes_(size_of(from.dtype)) {
  width_ = std::max(std::min(from.alignment, to.alignment) / element_bytes_, 1);
  while (width_ > 1 && !(indexer_.has_runs(0, width_) && indexer_.has_runs(1, width_))) width_ /= 2;
  indexer_.widen(width_);
  const auto& shape = indexer_.shape;
  const auto& strides = indexer_.strides;
  if (strides[0][0] != 1 || strides[0][1] == 1 || width_ > 1 || shape[0] < kMinToTranspose ||
      element_bytes_ > 8)
    return;
  for (int i = 1; i < indexer_.rank; ++i) {
    if (strides[i][1] != 1 || shape[i] < kMinToTranspose) continue;
    transpose_ = {.batch = indexer_,
                  .rows = shape[i],
                  .columns = shape[0],
                  .from_row_stride = 1,
                  .from_column_stride = strides[0][1],
                  .to_row_stride = strides[i][0]};
    transpose_.batch.erase(i);
    transpose_.batch.erase(0);
    return;
  }
}

void StridedCopy::run(const Context& context, const void* from, void* to) const {
  if (transpose_.rows > 0) {
    TileCopy copy = transpose_;
    copy.from = from;
    copy.to = to;
    return copy_tiles(context, element_bytes_, copy);
  }
  const int64_t steps = indexer_.steps();
  visit_word(element_bytes_ * width_, [&]<class Word>(Word) {
    device::launch(context, {std::min(ceil_div(steps, kThreads * kUnroll), kMaxBlocks), kThreads},
                   copy_vectors<Word>, indexer_, steps, element_bytes_, static_cast<const char*>(from),
                   static_cast<char*>(to));
  });
}

}  // namespace opsmith
