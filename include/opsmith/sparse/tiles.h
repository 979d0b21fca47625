// A block-sparse view of a pattern: tiles for the tensor cores, with a bit mask of each tile's entries.
#pragma once

#include "opsmith/device/row_block_scheduler.h"
#include "opsmith/element.h"
#include "opsmith/sparse/format.h"

namespace opsmith::sparse {

/// Keeps a format's arrays on its device, so that a view of plain pointers can be passed to a kernel.
class Arrays {
 public:
  template <class T>
  const T* hold(const std::vector<T>& items, Device device) {
    return held_.emplace_back(upload(items, device)).template as<T>();
  }

 private:
  std::vector<Tensor> held_;
};

struct Tiling {
  int height = 64;
  int width = 64;  ///< at most 64
  int least = 1;   ///< a tile with fewer entries is left out

  /// Declines settings that are out of range.
  static Tiling from(const Config& config);
  Config config() const { return {{"height", height}, {"width", width}, {"least", least}}; }
  int64_t area() const { return int64_t{height} * width; }
};

/// The tiles that a tiling selects from a pattern. Counting them is far cheaper than building `Tiles`.
struct TileCount : Prepared::Format {
  static const TileCount& of(const Context& context, const Pattern& pattern, Tiling tiling);
  TileCount(const Entries& all, Tiling tiling);

  int64_t tiles = 0;
  int64_t entries = 0;
  int64_t empty_row_blocks = 0;
  Indices lengths;         ///< the tile count of each row block, longest first
  Indices offsets{0};      ///< where each row block's tiles begin
  Indices column_offsets;  ///< each tile's first column, or -1 for an empty row block's placeholder
};

/// The indices of the ranges that these offsets delimit, longest first.
Indices longest_first(const Indices& offsets);

/// The schedule whose busiest CTA finishes first. `lengths` are the row blocks' tile counts, longest first.
/// `overhead` is the fixed cost of a row block, in tiles.
device::RowBlockScheduler balance_row_blocks(const Indices& lengths, int64_t batches, int multiprocessors,
                                             double overhead);

/// Removes the entries that lie in a tiling's tiles.
void remove_tiles(Entries& entries, Tiling tiling);

/// The tiles in BSR form, for host or device code. A row block is one row of tiles. An empty row block gets
/// one empty tile, so that mainloops always run at least once.
struct TilesView {
  Tiling tiling;
  int32_t row_block_count;
  int32_t count;
  const int32_t* offsets;         ///< where each row block's tiles begin
  const int32_t* longest_first;   ///< the row blocks, sorted by their number of tiles
  const int32_t* row_offsets;     ///< each tile's first row
  const int32_t* column_offsets;  ///< each tile's first column
  /// A line is one row of one tile. Bit i of its mask is set if the tile's column i is an entry.
  const uint64_t* masks;
  /// The index in the values of each line's first entry. In a canonical pattern the others follow it.
  const int32_t* starts;

  OPSMITH_HOST_DEVICE bool has(int64_t line, int column) const { return masks[line] >> column & 1; }
  /// The index in the values of the line's first entry at or after this column.
  OPSMITH_HOST_DEVICE int32_t position(int64_t line, int column) const {
    const uint64_t before = masks[line] & ((uint64_t{1} << column) - 1);
#ifdef __CUDA_ARCH__
    return starts[line] + __popcll(before);
#else
    return starts[line] + __builtin_popcountll(before);
#endif
  }
};

class Tiles : public Prepared::Format {
 public:
  static const Tiles& of(const Context& context, const Pattern& pattern, Tiling tiling);
  Tiles(const Entries& entries, Tiling tiling, Device device);

  TilesView view{};

 private:
  Arrays arrays_;
};

/// Declines a pattern with unsorted or repeated columns, whose values the masks couldn't locate.
void require_canonical(const Pattern& pattern);

/// Declines a plan that would copy more than its operands justify.
void require_modest(const Problem& problem, const char* what, double bytes);

}  // namespace opsmith::sparse
