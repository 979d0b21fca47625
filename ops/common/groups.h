// The tiles of a product over ragged groups, found on the device from the ends of its groups.
#pragma once

#include "opsmith/device/std.h"

namespace opsmith {

/// The ends of the groups. An end counts as at least the one before it, and at most `limit`. One more group
/// follows the last, with all that is left.
struct Offsets {
  const int32_t* ends = nullptr;  ///< null if there is only that one
  int64_t stride = 0;
  int64_t groups = 0;
  int64_t limit = 0;

  OPSMITH_HOST_DEVICE int64_t operator[](int64_t group) const {
    const int64_t end = group < groups ? ends[group * stride] : limit;
    return end < 0 ? 0 : end > limit ? limit : end;
  }

  OPSMITH_HOST_DEVICE int64_t group_of(int64_t index) const {
    int64_t group = 0;
    while ((*this)[group] <= index) ++group;
    return group;
  }
  /// Whether this is the group of what lies past the last end, whose results are zeros.
  OPSMITH_HOST_DEVICE bool is_rest(int64_t group) const { return has_ends && group == groups; }

  bool has_ends = false;  ///< an empty list of ends may have no address
};

struct GroupTile {
  int group;
  int begin, end;  ///< of the group
  int m, n;        ///< in tiles; `m` counts from the group's first row
};

/// Where a group stops, among the rows and among the tiles.
struct alignas(8) GroupEnd {
  int row = 0;
  int tile = 0;
};

struct GroupTiling {
  static constexpr int kRasterGroup = 16;  ///< rows of tiles that are visited together, to stay in L2

  int groups;  ///< that have tiles
  int tile_m;
  int tiles_m;  ///< of every group, or 0 if the groups share out the rows
  int tiles_n;

  OPSMITH_HOST_DEVICE int rows_of_tiles(int length) const {
    return tiles_m ? tiles_m : (length + tile_m - 1) / tile_m;
  }
  /// However the groups share out so many rows.
  int64_t most_tiles(int64_t rows) const {
    const int64_t filled = groups < rows ? groups : rows;
    return tiles_n * (tiles_m ? int64_t{tiles_m} * groups : filled + (rows - filled) / tile_m);
  }

  /// The tile must be one of this group's.
  OPSMITH_HOST_DEVICE GroupTile tile_in(int group, GroupEnd before, int end, int index) const {
    const int top = (index - before.tile) / (kRasterGroup * tiles_n) * kRasterGroup;
    const int place = index - before.tile - top * tiles_n;
    const int left = rows_of_tiles(end - before.row) - top;
    const int rows = left < kRasterGroup ? left : kRasterGroup;
    return {group, before.row, end, top + place % rows, place / rows};
  }

  OPSMITH_HOST_DEVICE GroupTile tile(const GroupEnd* table, int index) const {
    int low = 0;
    for (int high = groups - 1; low < high;) {
      const int middle = (low + high) / 2;
      table[middle].tile > index ? high = middle : low = middle + 1;
    }
    return tile_in(low, low > 0 ? table[low - 1] : GroupEnd{}, table[low].row, index);
  }
};

}  // namespace opsmith
