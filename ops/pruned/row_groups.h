// A row group is a set of the weight's row blocks with 128 output features in all. Each step loads some
// columns of x once, for every row block that has a tile there. L2's bandwidth bounds these products, so row
// blocks that share columns are grouped together.
#pragma once

#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {

inline constexpr int kRowGroupFeatures = 128;
inline constexpr int kQuarterFeatures = kRowGroupFeatures / 4;
inline constexpr int kTileM = 256;  ///< rows of x in an M tile
/// The column offset of a step whose columns aren't adjacent.
inline constexpr int32_t kGathered = -1;

/// Which row blocks form each row group, and the resulting steps.
struct RowGrouping : Prepared::Format {
  static const RowGrouping& of(const Context& context, const Pattern& pattern, Tiling tiling);

  struct Step {
    int32_t column_offset;
    int32_t tiles[4];  ///< of each of the row group's row blocks, or -1
  };

  Tiling tiling;
  Indices row_blocks;  ///< row group after row group, with -1 for none
  Indices offsets{0};  ///< where each row group's steps begin
  std::vector<Step> steps;

  /// Adds a step for each gathered tile, numbering those tiles from `first`. The steps alternate between a
  /// group's row blocks.
  RowGrouping followed_by(const TileCount& gathered, int32_t first) const;
  /// The step count of each row group, longest first.
  Indices lengths() const;
};

struct RowGroupsView {
  struct Quarter {
    int32_t row_offset;  ///< its first output feature, which may be out of bounds
    int32_t pitch;       ///< the stride between its rows of values
  };
  struct Step {
    int32_t column_offset;
    int32_t halves;      ///< bit h is set if half h of the row group has anything in it
    int32_t sources[4];  ///< the offset of each quarter's values in 16-byte vectors, or -1
  };

  const int32_t* offsets;
  const int32_t* longest_first;
  const Quarter* quarters;
  const Step* steps;
};

class RowGroups : public Prepared::Format {
 public:
  /// `in_place` reads the pattern's own values, and needs every tile to be full. Otherwise the values are
  /// packed by tiles. A nonzero `dense_stride` reads a dense weight with that row stride.
  RowGroups(const RowGrouping& grouping, const TileCount& count, const Pattern& pattern, bool in_place,
            int64_t dense_stride = 0);

  RowGroupsView view{};

 private:
  Arrays arrays_;
};

}  // namespace opsmith::sparse
