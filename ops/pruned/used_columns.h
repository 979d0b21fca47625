// A weight as dense blocks plus gathered tiles. Those hold the other entries, with empty columns removed.
#pragma once

#include "row_groups.h"

namespace opsmith::sparse {

/// The kernel's steps: each row group's blocks, and then its gathered tiles.
struct GatherSchedule : Prepared::Format {
  static const GatherSchedule& of(const Context& context, const Pattern& pattern, Tiling tiling);

  int64_t blocks = 0;  ///< the gathered tiles are numbered after them
  int64_t gathered = 0;
  RowGrouping grouping;
};

class UsedColumns : public Prepared::Format {
 public:
  static constexpr int kSide = 64;
  static constexpr int kSpareSteps = 7;  ///< at the end of `columns`, for a kernel that reads ahead

  static const UsedColumns& of(const Context& context, const Pattern& pattern, Tiling tiling);

  UsedColumns(const Entries& compacted, const Indices& positions, const Indices& used,
              const GatherSchedule& gathering, const TileCount& blocks, const Pattern& pattern);

  Tiles gathered;
  const int32_t* positions;  ///< maps the gathered tiles' positions to indices in the values
  RowGroups row_groups;
  const int32_t* columns;  ///< for each step, the columns to gather, with -1 for none

 private:
  Arrays arrays_;
};

}  // namespace opsmith::sparse
