// The tiles of a grouped product, found on the device from the ends of its groups.
#pragma once

#include "opsmith/device/std.h"

namespace opsmith::grouped {

struct GroupTile {
  int group;
  int begin, end;  ///< of the group
  int m, n;        ///< in tiles; `m` counts from the group's first row
};

struct GroupTiling {
  static constexpr int kRasterGroup = 16;  ///< rows of tiles that are visited together, to stay in L2

  int groups;
  int tile_m;
  int tiles_m;  ///< of every group, or 0 if the groups share out the rows
  int tiles_n;

  OPSMITH_HOST_DEVICE int rows_of_tiles(int length) const {
    return tiles_m ? tiles_m : (length + tile_m - 1) / tile_m;
  }
};

/// Walks forward through the groups, so the indices that it is given must not decrease.
class GroupCursor {
 public:
  /// `ends` must not decrease either.
  OPSMITH_HOST_DEVICE GroupCursor(const GroupTiling& tiling, const int* ends)
      : tiling_(tiling), ends_(ends) {}

  OPSMITH_HOST_DEVICE GroupTile tile(int index) {
    while (index >= first_ + rows_ * tiling_.tiles_n) {
      first_ += rows_ * tiling_.tiles_n;
      begin_ = end_;
      end_ = ends_[++group_];
      rows_ = tiling_.rows_of_tiles(end_ - begin_);
    }
    const int top =
        (index - first_) / (GroupTiling::kRasterGroup * tiling_.tiles_n) * GroupTiling::kRasterGroup;
    const int place = index - first_ - top * tiling_.tiles_n;
    const int rows = rows_ - top < GroupTiling::kRasterGroup ? rows_ - top : GroupTiling::kRasterGroup;
    return {group_, begin_, end_, top + place % rows, place / rows};
  }

 private:
  const GroupTiling& tiling_;
  const int* ends_;
  int group_ = -1;
  int begin_ = 0;
  int end_ = 0;
  int rows_ = 0;   ///< of tiles, in this group
  int first_ = 0;  ///< the index of this group's first tile
};

}  // namespace opsmith::grouped
