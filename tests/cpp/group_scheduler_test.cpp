#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

#include "../../ops/grouped/scheduler.h"

namespace opsmith::grouped {
namespace {

TEST(GroupCursor, VisitsEachTileOnceWhateverItsStep) {
  const std::vector<int> ends{0, 1, 1, 64, 129, 129, 2500, 2500};
  for (const int tiles_m : {0, 3, 19}) {
    const GroupTiling tiling{static_cast<int>(ends.size()), 64, tiles_m, 5};
    std::set<std::tuple<int, int, int>> wanted;
    for (int group = 0; group < tiling.groups; ++group) {
      const int rows = tiling.rows_of_tiles(ends[group] - (group > 0 ? ends[group - 1] : 0));
      for (int tile = 0; tile < rows * tiling.tiles_n; ++tile)
        wanted.emplace(group, tile % rows, tile / rows);
    }
    for (const int blocks : {1, 7, 132}) {
      std::set<std::tuple<int, int, int>> found;
      for (int block = 0; block < blocks; ++block) {
        GroupCursor cursor(tiling, ends.data());
        for (int index = block; index < std::ssize(wanted); index += blocks) {
          const GroupTile tile = cursor.tile(index);
          EXPECT_EQ(tile.begin, tile.group > 0 ? ends[tile.group - 1] : 0);
          EXPECT_EQ(tile.end, ends[tile.group]);
          found.emplace(tile.group, tile.m, tile.n);
        }
      }
      EXPECT_EQ(found, wanted);
    }
  }
}

}  // namespace
}  // namespace opsmith::grouped
