// What the portable kernels have in common.
#pragma once

#include "../common/pack.h"
#include "opsmith/gemm.h"

namespace opsmith {

/// The portable kernels number their blocks in 32 bits, and take the batch from a single GemmCall.
inline void require_one_grid(const Gemm& gemm, int64_t blocks) {
  require(gemm.batch.size() <= 2, "the batch dimensions ", gemm.batch, " don't merge into two");
  require(blocks <= INT32_MAX, "it would need ", blocks, " blocks");
}

/// For kernels that read their operands 16 bytes at a time with no staging, and so suit only a short K.
inline void require_short_aligned_runs(const Gemm& gemm, int64_t longest_k) {
  const int width = 16 / size_of(gemm.a.dtype);
  require(gemm.k <= longest_k, "K is ", gemm.k, ", which is over ", longest_k);
  require(gemm.k % width == 0 && gemm.n % width == 0, "K and N are ", gemm.k, " and ", gemm.n,
          ", but must be multiples of ", width);
  require(has_aligned_rows(gemm.a), gemm.a.argument, " doesn't have contiguous rows aligned to 16 bytes");
  require(has_aligned_rows(gemm.b) || has_aligned_rows(gemm.b.transposed()), gemm.b.argument,
          " has neither rows nor columns that are contiguous and aligned to 16 bytes");
}

inline int64_t tile_count(const Gemm& gemm, int tile_m, int tile_n) {
  return ceil_div(gemm.m, tile_m) * ceil_div(gemm.n, tile_n) * gemm.batches();
}

#ifdef __CUDACC__
/// The position of a numbered tile. Tiles are rasterised in groups of eight rows, for locality in L2.
struct TileOrigin {
  BatchIndex batch;
  int64_t row;
  int64_t column;

  __device__ TileOrigin(const GemmCall& call, uint32_t index, int tile_m, int tile_n) {
    constexpr uint32_t kRasterGroup = 8;
    const auto down = static_cast<uint32_t>(ceil_div(call.m, tile_m));
    const auto across = static_cast<uint32_t>(ceil_div(call.n, tile_n));
    const uint32_t in_matrix = index % (down * across);
    const uint32_t first = in_matrix / across / kRasterGroup * kRasterGroup;
    const uint32_t rows = min(down - first, kRasterGroup);
    const uint32_t in_group = in_matrix - first * across;
    batch = call.batch(index / (down * across));
    row = int64_t{first + in_group % rows} * tile_m;
    column = int64_t{in_group / rows} * tile_n;
  }
};
#endif

}  // namespace opsmith
