#include <algorithm>

#include "opsmith/cuda/launch.h"
#include "passes.h"

namespace opsmith::conv {
namespace {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;
constexpr int kTile = 64;
constexpr int kMinToTranspose = 16;  // a thinner matrix leaves most of a tile's threads idle
constexpr int64_t kMaxBlocks = 1 << 20;

template <class Word>
__global__ void __launch_bounds__(kThreads) conv_copy(const __grid_constant__ Walk<2> walk, int64_t steps,
                                                      int element_bytes, const char* from, char* to) {
  constexpr int64_t kPerBlock = kThreads * kUnroll;
  device::pdl_wait();
  for (int64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < steps; first += gridDim.x * kPerBlock) {
    Word words[kUnroll];
    int64_t offsets[kUnroll][2];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      walk.locate(min(first + i * kThreads, steps - 1), offsets[i]);
      words[i] = *reinterpret_cast<const Word*>(from + offsets[i][1] * element_bytes);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < steps)
        *reinterpret_cast<Word*>(to + offsets[i][0] * element_bytes) = words[i];
    }
  }
}

/// Matrices whose rows are contiguous in the destination, and whose columns are in the source.
struct Transposition {
  int64_t rows, row_stride, columns, column_stride, tiles;
};

template <class Word>
__global__ void __launch_bounds__(kThreads)
    conv_transpose(const __grid_constant__ Walk<2> matrices, Transposition t, const Word* from, Word* to) {
  __shared__ Word tile[kTile][kTile + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1)];
  const int lane = threadIdx.x % kTile;
  const int first_line = threadIdx.x / kTile;
  const int64_t across = ceil_div(t.columns, kTile);
  const int64_t down = ceil_div(t.rows, kTile);
  device::pdl_wait();
  for (int64_t index = blockIdx.x; index < t.tiles; index += gridDim.x) {
    int64_t offsets[2];
    matrices.locate(index / (across * down), offsets);
    const int64_t row = index / across % down * kTile;
    const int64_t column = index % across * kTile;
    const Word* source = from + offsets[1] + column * t.column_stride + row + lane;
    Word* target = to + offsets[0] + row * t.row_stride + column + lane;
    const int rows = min(t.rows - row, int64_t{kTile});
    const int columns = min(t.columns - column, int64_t{kTile});
#pragma unroll
    for (int i = 0; i < kTile; i += kThreads / kTile) {
      const int line = first_line + i;
      tile[line][lane] = lane < rows && line < columns ? source[line * t.column_stride] : Word{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile; i += kThreads / kTile) {
      const int line = first_line + i;
      if (line < rows && lane < columns) target[line * t.row_stride] = tile[lane][line];
    }
    __syncthreads();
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

Copy::Copy(const Layout& from, const Layout& to)
    : walk_(from.shape, {to.strides, from.strides}), element_bytes_(size_of(from.dtype)) {
  width_ = std::min(from.alignment, to.alignment) / element_bytes_;
  while (width_ > 1 && !(walk_.has_runs(0, width_) && walk_.has_runs(1, width_))) width_ /= 2;
  walk_.widen(width_);
  if (walk_.strides[0][0] != 1 || walk_.strides[0][1] == 1 || width_ > 1 || walk_.shape[0] < kMinToTranspose)
    return;
  for (int i = 1; i < walk_.rank; ++i) {
    if (walk_.strides[i][1] != 1 || walk_.shape[i] < kMinToTranspose) continue;
    columns_ = walk_.shape[0];
    column_stride_ = walk_.strides[0][1];
    rows_ = walk_.shape[i];
    row_stride_ = walk_.strides[i][0];
    walk_.shape[0] = walk_.shape[i] = 1;
    return;
  }
}

void Copy::run(const Context& context, const void* from, void* to) const {
  const int64_t steps = walk_.steps();
  visit_word(element_bytes_ * width_, [&]<class Word>(Word) {
    if (rows_ == 0) {
      device::launch(context, {std::min(ceil_div(steps, kThreads * kUnroll), kMaxBlocks), kThreads},
                     conv_copy<Word>, walk_, steps, element_bytes_, static_cast<const char*>(from),
                     static_cast<char*>(to));
    } else if constexpr (sizeof(Word) <= 8) {
      const int64_t tiles = steps * ceil_div(rows_, kTile) * ceil_div(columns_, kTile);
      device::launch(context, {std::min(tiles, kMaxBlocks), kThreads}, conv_transpose<Word>, walk_,
                     {rows_, row_stride_, columns_, column_stride_, tiles}, static_cast<const Word*>(from),
                     static_cast<Word*>(to));
    }
  });
}

}  // namespace opsmith::conv
