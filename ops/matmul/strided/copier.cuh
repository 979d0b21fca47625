// How a block's threads move a tile between global and shared memory, in aligned chunks of 16 bytes.
#pragma once

#include "../../common/registers.cuh"
#include "parameters.h"

namespace opsmith::strided {

template <class T>
inline constexpr int kChunk = 16 / sizeof(T);

/// How many elements an address lies past a multiple of 16 bytes.
template <class T>
__device__ int shift_of(const T* address) {
  return reinterpret_cast<uintptr_t>(address) / sizeof(T) % kChunk<T>;
}

/// A thread's part in it: some of the chunks of some of one matrix's runs.
template <class T>
class Copier {
 public:
  /// The tile begins at `origin`, and its place in shared memory `offset` elements in.
  __device__ Copier(const TileLayout& layout, T* origin, int offset, int matrices, int rows)
      : layout_(layout) {
    const auto [runs, lane] = layout.lanes.divmod(threadIdx.x);
    const auto [matrix, line] = layout.runs_at_once.divmod(runs);
    const bool is_one_run = layout.run == TileLayout::Run::tile;
    line_ = kept<int>(matrix < (is_one_run ? 1 : matrices) ? line : INT32_MAX);
    position_ = kept<int>(lane * kChunk<T>);
    start_ = kept<int>(offset + shift_of(origin) + matrix * layout.matrix_pitch + line * layout.line_pitch);
    run_ = kept(origin + (matrix * layout.matrix_stride + line * layout.line_stride));
    __builtin_assume(__isGlobal(run_));
    rows_ = kept(is_one_run ? rows * matrices : rows);
  }

  /// Calls `use(shared_offset, address, begin, end)` for each chunk of the tile that is `moved` elements on.
  /// The chunk's elements from `begin` to `end` belong to the tile. Those two may lie outside the chunk.
  template <class Use>
  __device__ void for_each_chunk(int columns, int64_t moved, const Use& use) const {
    const bool is_packed = layout_.run != TileLayout::Run::line;
    const int lines = is_packed ? 1 : layout_.by_rows ? rows_ : columns;
    const int length = is_packed ? rows_ * columns : layout_.by_rows ? columns : rows_;
    const int at_once = layout_.runs_at_once.value();
    T* run = run_ + moved;
#pragma unroll 1
    for (int line = line_, start = start_; line < lines; line += at_once) {
#pragma unroll 1
      for (int at = position_ - (start & (kChunk<T> - 1)); at < length;
           at += layout_.lanes.value() * kChunk<T>)
        use(start + at, run + at, -at, length - at);
      start += at_once * layout_.line_pitch;
      run += layout_.run_step;
    }
  }

 private:
  const TileLayout& layout_;
  T* run_;
  int line_, position_, start_, rows_;
};

}  // namespace opsmith::strided
