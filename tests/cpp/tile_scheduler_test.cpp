#include "opsmith/device/tile_scheduler.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <tuple>

namespace opsmith::device {
namespace {

TEST(FastDivmod, AgreesWithDivision) {
  constexpr uint32_t kLargest = INT32_MAX;
  std::mt19937 random(1);
  for (int trial = 0; trial < 10'000; ++trial) {
    const uint32_t value = std::max<uint32_t>((random() & kLargest) >> trial % 31, 1);
    for (const uint32_t number : {0u, value - 1, value, kLargest / value * value - 1, kLargest}) {
      const auto [quotient, remainder] = FastDivmod(value).divmod(number);
      ASSERT_EQ(quotient, number / value) << number << " / " << value;
      ASSERT_EQ(remainder, number % value);
    }
  }
}

TEST(TileScheduler, GivesEachTileOnce) {
  constexpr int kDown = 7, kAcross = 5, kSplits = 3, kBatches = 2;
  for (const ClusterShape cluster_shape : {ClusterShape::m1n1, ClusterShape::m2n1, ClusterShape::m1n2}) {
    for (int raster_group = 1; raster_group <= kDown; ++raster_group) {
      const TileScheduler scheduler(cluster_shape, kDown, kAcross, raster_group, kSplits, kBatches);
      std::set<std::tuple<int, int, int, int>> seen;
      for (uint32_t index = 0; index < scheduler.count; ++index) {
        for (int cta_rank = 0; cta_rank < scheduler.cluster_size(); ++cta_rank) {
          const Tile tile = scheduler.tile(index, cta_rank);
          seen.emplace(tile.m, tile.n, tile.split, tile.batch);
          EXPECT_TRUE(tile.m >= 0 && tile.m < kDown * (cluster_shape == ClusterShape::m2n1 ? 2 : 1));
          EXPECT_TRUE(tile.n >= 0 && tile.n < kAcross * (cluster_shape == ClusterShape::m1n2 ? 2 : 1));
          EXPECT_TRUE(tile.split < kSplits && tile.batch < kBatches);
        }
      }
      EXPECT_EQ(seen.size(), kDown * kAcross * kSplits * kBatches * scheduler.cluster_size());
    }
  }
}

}  // namespace
}  // namespace opsmith::device
