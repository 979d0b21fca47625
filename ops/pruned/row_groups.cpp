#include "row_groups.h"

#include <algorithm>
#include <span>

namespace opsmith::sparse {
namespace {

constexpr int kNeighbours = 128;  // how many groups are searched for a partner

/// Some row blocks, and the union of their tiles' column offsets.
struct Group {
  Indices row_blocks;
  Indices column_offsets;
};

std::vector<Group> each_alone(const TileCount& count) {
  std::vector<Group> groups;
  for (int32_t row_block = 0; row_block < std::ssize(count.lengths); ++row_block) {
    Indices column_offsets(count.column_offsets.begin() + count.offsets[row_block],
                           count.column_offsets.begin() + count.offsets[row_block + 1]);
    std::erase(column_offsets, -1);
    groups.push_back({{row_block}, std::move(column_offsets)});
  }
  return groups;
}

Group joined(Group first, const Group& second) {
  first.row_blocks.insert(first.row_blocks.end(), second.row_blocks.begin(), second.row_blocks.end());
  Indices column_offsets;
  std::ranges::set_union(first.column_offsets, second.column_offsets, std::back_inserter(column_offsets));
  return {std::move(first.row_blocks), std::move(column_offsets)};
}

/// Pairs groups greedily by the number of columns that they share. An odd one out gets an empty partner.
void pair_up(std::span<const Group> groups, std::vector<Group>& pairs) {
  struct Match {
    int64_t shared;
    int first, second;
  };
  std::vector<Match> matches;
  Indices both;
  for (int apart = 1; apart < std::ssize(groups); ++apart) {
    for (int first = 0; first + apart < std::ssize(groups); ++first) {
      both.clear();
      std::ranges::set_intersection(groups[first].column_offsets, groups[first + apart].column_offsets,
                                    std::back_inserter(both));
      matches.push_back({std::ssize(both), first, first + apart});
    }
  }
  std::ranges::stable_sort(matches, std::greater(), &Match::shared);
  std::vector<bool> taken(groups.size());
  for (const auto& [shared, first, second] : matches) {
    if (taken[first] || taken[second]) continue;
    taken[first] = taken[second] = true;
    pairs.push_back(joined(groups[first], groups[second]));
  }
  for (int odd = 0; odd < std::ssize(groups); ++odd) {
    if (!taken[odd]) pairs.push_back(joined(groups[odd], {Indices(groups[odd].row_blocks.size(), -1), {}}));
  }
}

RowGrouping from_groups(const std::vector<Group>& groups, const TileCount& count, Tiling tiling) {
  RowGrouping grouping;
  grouping.tiling = tiling;
  for (const Group& group : groups) {
    const auto first = std::ssize(grouping.steps);
    for (const int32_t column_offset : group.column_offsets)
      grouping.steps.push_back({column_offset, {-1, -1, -1, -1}});
    for (int slot = 0; slot < std::ssize(group.row_blocks); ++slot) {
      const int32_t row_block = group.row_blocks[slot];
      grouping.row_blocks.push_back(row_block);
      if (row_block < 0) continue;
      for (int32_t tile = count.offsets[row_block];
           tile < count.offsets[row_block + 1] && count.column_offsets[tile] >= 0; ++tile) {
        const auto place = std::ranges::lower_bound(group.column_offsets, count.column_offsets[tile]) -
                           group.column_offsets.begin();
        grouping.steps[first + place].tiles[slot] = tile;
      }
    }
    grouping.offsets.push_back(static_cast<int32_t>(grouping.steps.size()));
  }
  return grouping;
}

}  // namespace

const RowGrouping& RowGrouping::of(const Context& context, const Pattern& pattern, Tiling tiling) {
  const TileCount& count = TileCount::of(context, pattern, tiling);
  return pattern.format(context, "row grouping", tiling.config(), [&] {
    std::vector<Group> groups = each_alone(count);
    for (int features = tiling.height; features < kRowGroupFeatures; features *= 2) {
      std::vector<Group> pairs;
      for (size_t first = 0; first < groups.size(); first += kNeighbours)
        pair_up(std::span(groups).subspan(first, std::min<size_t>(kNeighbours, groups.size() - first)),
                pairs);
      groups = std::move(pairs);
    }
    return new RowGrouping(from_groups(groups, count, tiling));
  });
}

RowGrouping RowGrouping::followed_by(const TileCount& gathered, int32_t first) const {
  RowGrouping whole;
  whole.tiling = tiling;
  whole.row_blocks = row_blocks;
  const int slots = kRowGroupFeatures / tiling.height;
  for (size_t row_group = 0; row_group + 1 < offsets.size(); ++row_group) {
    whole.steps.insert(whole.steps.end(), steps.begin() + offsets[row_group],
                       steps.begin() + offsets[row_group + 1]);
    for (int index = 0; index < gathered.lengths.front() * slots; ++index) {
      const int32_t row_block = row_blocks[row_group * slots + index % slots];
      if (row_block < 0) continue;
      const int32_t tile = gathered.offsets[row_block] + index / slots;
      if (tile >= gathered.offsets[row_block + 1] || gathered.column_offsets[tile] < 0) continue;
      whole.steps.push_back({kGathered, {-1, -1, -1, -1}});
      whole.steps.back().tiles[index % slots] = first + tile;
    }
    whole.offsets.push_back(static_cast<int32_t>(whole.steps.size()));
  }
  return whole;
}

Indices RowGrouping::lengths() const {
  Indices all(offsets.size() - 1);
  for (size_t row_group = 0; row_group < all.size(); ++row_group)
    all[row_group] = offsets[row_group + 1] - offsets[row_group];
  std::ranges::sort(all, std::greater());
  return all;
}

RowGroups::RowGroups(const RowGrouping& grouping, const TileCount& count, const Pattern& pattern,
                     bool in_place, int64_t dense_stride) {
  const Tiling tiling = grouping.tiling;
  const int quarters_per_block = tiling.height / kQuarterFeatures;
  std::vector<RowGroupsView::Quarter> quarters;
  std::vector<RowGroupsView::Step> steps;
  for (const RowGrouping::Step& step : grouping.steps)
    steps.push_back({step.column_offset, 0, {-1, -1, -1, -1}});
  for (int64_t quarter = 0; quarter < std::ssize(grouping.row_blocks) * quarters_per_block; ++quarter) {
    const int32_t row_block = grouping.row_blocks[quarter / quarters_per_block];
    if (row_block < 0) {
      quarters.push_back({static_cast<int32_t>(pattern.rows()), 0});
      continue;
    }
    const int64_t row_offset = int64_t{row_block} * tiling.height;
    const auto down = static_cast<int32_t>(quarter % quarters_per_block * kQuarterFeatures);
    const int32_t tiles_in_row = in_place ? count.offsets[row_block + 1] - count.offsets[row_block] : 1;
    const int32_t pitch = dense_stride > 0 ? static_cast<int32_t>(dense_stride) : tiling.width * tiles_in_row;
    quarters.push_back({static_cast<int32_t>(row_offset + down), pitch});
    for (int32_t at = grouping.offsets[quarter / 4]; at < grouping.offsets[quarter / 4 + 1]; ++at) {
      const int64_t tile = grouping.steps[at].tiles[quarter % 4 / quarters_per_block];
      if (tile < 0) continue;
      const int64_t origin =
          dense_stride > 0 ? row_offset * dense_stride + count.column_offsets[tile]
          : in_place ? pattern.host_indptr()[row_offset] + (tile - count.offsets[row_block]) * tiling.width
                     : tile * tiling.area();
      steps[at].sources[quarter % 4] = static_cast<int32_t>((origin + int64_t{down} * pitch) / 8);
      steps[at].halves |= 1 << quarter % 4 / 2;
    }
  }
  const Device device = pattern.device();
  view = {arrays_.hold(grouping.offsets, device), arrays_.hold(longest_first(grouping.offsets), device),
          arrays_.hold(quarters, device), arrays_.hold(steps, device)};
}

}  // namespace opsmith::sparse
