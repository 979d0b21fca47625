#include <algorithm>

#include "opsmith/cuda/launch.h"
#include "tile_copy.cuh"

namespace opsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;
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

template <class Bits>
__global__ void __launch_bounds__(kTileCopyThreads, sizeof(Bits) <= 4 ? 5 : 2)
    copy_tile(const __grid_constant__ TileJobs jobs) {
  device::pdl_wait();
  for_each_column<Bits>(jobs, [](const TileJob& job, const TileColumn<Bits>& mine) {
    Bits* to = static_cast<Bits*>(job.to) + mine.row_offset + mine.first_column + mine.column;
#pragma unroll
    for (int i = 0; i < mine.kCount; ++i, to += mine.kStep * job.to_row_stride) {
      if (mine.has_column && i * mine.kStep < mine.rows_left) *to = mine.values[i];
    }
  });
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
  const TileJobs jobs{{{first, INT32_MAX}, {second, INT32_MAX}}};
  visit_word(element_bytes, [&]<class Word>(Word) {
    if constexpr (sizeof(Word) <= 8)
      device::launch(context, {jobs.blocks(), kTileCopyThreads}, copy_tile<Word>, jobs);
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
