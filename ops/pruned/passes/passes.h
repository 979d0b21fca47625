// The passes that plans for pruned weights are built from. All but FineLaunch also run on the host.
#pragma once

#include <span>

#include "../fine.h"
#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {

/// Lays the values out tile after tile, each by rows, with zeros where there is no entry.
void pack_tiles(const Context& context, const TensorView& values, const TilesView& tiles, void* packed);

/// Does the same from a dense weight, ignoring its pruned elements.
void pack_masked_tiles(const Context& context, const TensorView& weight, const TilesView& tiles,
                       void* packed);

/// Copies a dense weight's elements at the pattern's entries, in the pattern's order.
void gather_entries(const Context& context, const TensorView& weight, const Pattern& pattern, void* values);

void pack_terms(const Context& context, const TensorView& values, const SlicesView& slices, TermPair* pairs);

/// `packed[row][i] = from[row][positions[i]]`, or 0 where that position is -1. `count` is a multiple of 8.
void pack_columns(const Context& context, const MatrixView& from, int64_t rows, const int32_t* positions,
                  int64_t count, void* packed);

/// Scatters the compacted columns in `call.b` to the output, and applies the epilogue. `new_indices` gives
/// each output column's index in `call.b`, or -1 if its product is 0.
void scatter_columns(const Context& context, const Gemm& gemm, const GemmCall& call,
                     const int32_t* new_indices);

/// In one launch, packs 16-bit blocks and then gathered tiles, and zeroes the counters. The gathered tiles
/// find their values through `positions`.
void pack_blocks_and_gathered(const Context& context, const TensorView& values, const TilesView& blocks,
                              const TilesView& gathered, const int32_t* positions, void* packed,
                              std::span<int> counters);

struct FineLaunch {
  static bool fits(const Gpu& gpu, const Gemm& gemm, int lanes);
  static void allow(const Context& context, DType dtype);

  FineLaunch(const Gpu& gpu, const Gemm& gemm, int lanes);
  void run(const Context& context, const Gemm& gemm, const GemmCall& call, const SlicesView& slices,
           const TermPair* pairs) const;

  int lanes;
  int warps;
  int64_t m_tiles;  ///< of x's rows
  int splits;       ///< the blocks that share an M tile, taking its groups in turn
};

}  // namespace opsmith::sparse
