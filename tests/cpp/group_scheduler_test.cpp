#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

#include "../../ops/common/groups.h"
#include "../../ops/common/widen_bytes.h"

namespace opsmith {
namespace {

TEST(GroupTiling, GivesEachTileOneIndex) {
  const std::vector<int> ends{0, 1, 1, 64, 129, 129, 2500, 2500};
  for (const int tiles_m : {0, 3, 19}) {
    const GroupTiling tiling{static_cast<int>(ends.size()), 64, tiles_m, 5};
    std::set<std::tuple<int, int, int>> wanted;
    std::vector<GroupEnd> table;
    for (int group = 0; group < tiling.groups; ++group) {
      const int rows = tiling.rows_of_tiles(ends[group] - (group > 0 ? ends[group - 1] : 0));
      for (int tile = 0; tile < rows * tiling.tiles_n; ++tile)
        wanted.emplace(group, tile % rows, tile / rows);
      table.push_back({ends[group], static_cast<int>(wanted.size())});
    }
    std::set<std::tuple<int, int, int>> found;
    for (int index = 0; index < std::ssize(wanted); ++index) {
      const GroupTile tile = tiling.tile(table.data(), index);
      EXPECT_EQ(tile.begin, tile.group > 0 ? ends[tile.group - 1] : 0);
      EXPECT_EQ(tile.end, ends[tile.group]);
      found.emplace(tile.group, tile.m, tile.n);
    }
    EXPECT_EQ(found, wanted);
    EXPECT_LE(std::ssize(wanted), tiling.most_tiles(ends.back()));
  }
}

TEST(GroupTiling, CountsTheMostTilesExactly) {
  EXPECT_EQ((GroupTiling{128, 64, 0, 2}.most_tiles(8)), 16);
  EXPECT_EQ((GroupTiling{3, 64, 0, 1}.most_tiles(65 + 65 + 1)), 5);
  EXPECT_EQ((GroupTiling{1, 64, 0, 1}.most_tiles(128)), 2);
}

TEST(WidenBytes, GivesEveryE4m3ValueWithoutItsInstruction) {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const auto wanted = load_as<float>(&byte, DType::float8_e4m3fn, 0);
    for (const int place : {0, 1}) {
      const uint32_t halves = e4m3_as_small_halves(byte << 8 * place | 0xffff0000);
      const float found = 256 * load_as<float>(&halves, DType::float16, place);
      EXPECT_TRUE(found == wanted || (std::isnan(found) && std::isnan(wanted))) << byte;
      EXPECT_EQ(load_as<float>(&halves, DType::float16, 1 - place), 0);
    }
  }
}

}  // namespace
}  // namespace opsmith
