// A weight whose bands have each closed up, to keep only the columns in which they have entries.
#pragma once

#include "bundles.h"

namespace opsmith::sparse {

class UsedColumns : public Prepared::Format {
 public:
  static constexpr Cut kCut{.height = 64, .width = 64};
  static constexpr int kSpareTiles = 2;  ///< at the end of `columns`, for a kernel that reads ahead

  static const TileCount& count(const Context& context, const Pattern& pattern);
  static const UsedColumns& of(const Context& context, const Pattern& pattern);

  UsedColumns(const Entries& closed_up, const Indices& used, const TileCount& count, const Pattern& pattern);

  Tiles tiles;
  Bundles bundles;         ///< with a step for each tile
  const int32_t* columns;  ///< the weight's column for each of every tile's, and 0 for padding

 private:
  Arrays arrays_;
};

}  // namespace opsmith::sparse
