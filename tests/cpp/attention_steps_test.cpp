#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "../../ops/attention/tiled/steps.h"
#include "opsmith/registry.h"

namespace opsmith::attention {
namespace {

Tiled job_for(int queries, int keys, int left, int right, int splits) {
  const Layout q(DType::float16, Device::cpu(), {1, 2, queries, 8}),
      k(DType::float16, Device::cpu(), {1, 1, keys, 8});
  Attention call(Call(Registry::global().find("attention"),
                      {{"q", q}, {"k", k}, {"v", k}, {"window", Dims{left, right}}}));
  call.has_lengths = true;
  return {.call = call, .schedule = {.splits = splits}};
}

/// Every score that counts must be in one step, and a step that tests none must hold no other.
template <int kWidth, bool kByKey>
void expect_cover(int queries, int length, int left, int right, int splits) {
  constexpr int kHeight = 128, kKeys = 300;
  const Tiled job = job_for(queries, kKeys, left, right, splits);
  const auto sees = [&](int row, int column) {
    const int query = kByKey ? column : row, key = kByKey ? row : column,
              ahead = key - (query + length - queries);
    return query < queries && key >= 0 && key < length && (left < 0 || ahead >= -left) &&
           (right < 0 || ahead <= right);
  };
  const Band band = kByKey ? job.call.band(length).transposed() : job.call.band(length);
  const int shift = shift_for(job.call, length, kByKey ? kHeight : kWidth);
  int covered = 0, wanted = 0;
  for (int block = 0; block < 4; ++block) {
    const int top = block * kHeight + (kByKey ? shift : 0);
    std::set<std::pair<int, int>> taken;
    for (int split = 0; split < splits; ++split) {
      Steps<kWidth, kByKey> steps(job, {0, 0, block, split}, band, top, kHeight, kByKey ? 0 : shift);
      for (Step step; steps.next(step);) {
        EXPECT_TRUE(taken.emplace(step.head, step.column).second);
        EXPECT_LE(kByKey ? top + kHeight : step.column + kWidth, length);
        int seen = 0;
        for (int i = 0; i < kHeight * kWidth; ++i) seen += sees(top + i / kWidth, step.column + i % kWidth);
        EXPECT_GT(seen, 0);
        if (!(step.flags & Step::kPartial)) {
          EXPECT_EQ(seen, (kByKey ? kHeight : std::min(kHeight, queries - top)) * kWidth);
        }
        covered += seen;
      }
    }
  }
  for (int i = 0; i < queries * kKeys; ++i)
    wanted += kByKey ? 2 * sees(i % kKeys, i / kKeys) : sees(i / kKeys, i % kKeys);
  EXPECT_EQ(covered, wanted);
}

TEST(AttentionSteps, CoverTheBandAndNothingPastTheLength) {
  for (const int queries : {1, 128, 290}) {
    for (const int length : {0, 1, 129, 256, 300}) {
      for (const auto& [left, right] : {std::pair{-1, -1}, {-1, 0}, {0, 0}, {140, 7}}) {
        SCOPED_TRACE(testing::PrintToString(std::tuple{queries, length, left, right}));
        expect_cover<128, false>(queries, length, left, right, 1);
        expect_cover<64, false>(queries, length, left, right, 3);
        expect_cover<64, true>(queries, length, left, right, 1);
      }
    }
  }
}

TEST(AttentionSchedule, GivesEachItemOneIndex) {
  const Schedule schedule{.blocks = 5,
                          .heads = 7,
                          .all_heads = 14,
                          .splits = 3,
                          .section_heads = 4,
                          .sections = 3,
                          .is_descending = true};
  std::set<int> places;
  for (int index = 0; index < schedule.count(); ++index) {
    const Item item = schedule.at(index);
    places.insert(((item.batch * 7 + item.head) * 5 + item.block) * 3 + item.split);
  }
  EXPECT_EQ(std::tuple(places.size(), *places.begin(), *places.rbegin()), std::tuple(size_t{210}, 0, 209));
  EXPECT_EQ(schedule.at(0).block, 4);
}

}  // namespace
}  // namespace opsmith::attention
