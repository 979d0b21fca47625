// Bands of a weight in bundles of 128 units. A bundle's step fetches some columns of x once, for all its
// bands that have a tile there. L2's bandwidth bounds these products, so bands that share columns go
// together.
#pragma once

#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {

inline constexpr int kRowGroupFeatures = 128;
inline constexpr int kQuarterFeatures = kRowGroupFeatures / 4;
inline constexpr int kTileM = 256;  ///< of x, which a bundle's steps take at once
/// In place of a step's first column, if its columns aren't adjacent.
inline constexpr int32_t kGathered = -1;

/// Which bands go together, and the steps that result.
struct RowGrouping : Prepared::Format {
  static const RowGrouping& of(const Context& context, const Pattern& pattern, Tiling tiling);

  struct Step {
    int32_t column_offset;
    int32_t tiles[4];  ///< of each of the bundle's bands, or -1
  };

  Tiling tiling;
  Indices row_blocks;  ///< bundle after bundle, with -1 for none
  Indices offsets{0};  ///< where each bundle's steps begin
  std::vector<Step> steps;

  /// With a further step for each of these tiles, whose numbers begin at `first`. A bundle's bands take
  /// turns.
  RowGrouping followed_by(const TileCount& gathered, int32_t first) const;
  /// The steps in each bundle, most first.
  Indices lengths() const;
};

struct RowGroupsView {
  struct Quarter {
    int32_t row_offset;  ///< its first unit, which may be beyond the last
    int32_t pitch;       ///< from one of its rows of values to the next
  };
  struct Step {
    int32_t column_offset;
    int32_t halves;      ///< bit h is set if half h of the bundle has anything in it
    int32_t sources[4];  ///< each quarter's first value, counted in eights, or -1
  };

  const int32_t* offsets;
  const int32_t* longest_first;
  const Quarter* quarters;
  const Step* steps;
};

class RowGroups : public Prepared::Format {
 public:
  /// `in_place` is for the pattern's own values, where every tile is full. Otherwise they are packed by
  /// tiles. With a `dense_stride`, they lie in a dense weight whose rows are that far apart.
  RowGroups(const RowGrouping& grouping, const TileCount& count, const Pattern& pattern, bool in_place,
            int64_t dense_stride = 0);

  RowGroupsView view{};

 private:
  Arrays arrays_;
};

}  // namespace opsmith::sparse
