#include "opsmith/device/tile_scheduler.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <tuple>

namespace opsmith::device {
namespace {

TEST(Divisor, AgreesWithDivision) {
  constexpr uint32_t kLargest = INT32_MAX;
  std::mt19937 random(1);
  for (int trial = 0; trial < 10'000; ++trial) {
    const uint32_t value = std::max<uint32_t>((random() & kLargest) >> trial % 31, 1);
    for (const uint32_t number : {0u, value - 1, value, kLargest / value * value - 1, kLargest}) {
      uint32_t remainder = number;
      ASSERT_EQ(Divisor(value).take_from(remainder), number / value) << number << " / " << value;
      ASSERT_EQ(remainder, number % value);
    }
  }
}

TEST(TileScheduler, GivesEachTileOnce) {
  constexpr int kDown = 7, kAcross = 5, kSplits = 3, kBatches = 2;
  for (const Pairing pairing : {Pairing::none, Pairing::along_m, Pairing::along_n}) {
    for (int band = 1; band <= kDown; ++band) {
      const TileScheduler scheduler(pairing, kDown, kAcross, band, kSplits, kBatches);
      std::set<std::tuple<int, int, int, int>> seen;
      for (uint32_t index = 0; index < scheduler.count; ++index) {
        for (int place = 0; place < scheduler.cluster(); ++place) {
          const Tile tile = scheduler.tile(index, place);
          seen.emplace(tile.m, tile.n, tile.split, tile.batch);
          EXPECT_TRUE(tile.m >= 0 && tile.m < kDown * (pairing == Pairing::along_m ? 2 : 1));
          EXPECT_TRUE(tile.n >= 0 && tile.n < kAcross * (pairing == Pairing::along_n ? 2 : 1));
          EXPECT_TRUE(tile.split < kSplits && tile.batch < kBatches);
        }
      }
      EXPECT_EQ(seen.size(), kDown * kAcross * kSplits * kBatches * scheduler.cluster());
    }
  }
}

}  // namespace
}  // namespace opsmith::device
