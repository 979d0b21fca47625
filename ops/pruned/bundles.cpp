#include "bundles.h"

#include <algorithm>
#include <span>

namespace opsmith::sparse {
namespace {

constexpr int kNeighbours = 128;  // among which a group looks for its partner

/// Some bands, and the places of all their tiles.
struct Group {
  Indices bands;
  Indices lefts;
};

std::vector<Group> each_alone(const TileCount& count) {
  std::vector<Group> groups;
  for (int32_t band = 0; band < std::ssize(count.lengths); ++band) {
    Indices lefts(count.lefts.begin() + count.offsets[band], count.lefts.begin() + count.offsets[band + 1]);
    std::erase(lefts, -1);
    groups.push_back({{band}, std::move(lefts)});
  }
  return groups;
}

Group joined(Group first, const Group& second) {
  first.bands.insert(first.bands.end(), second.bands.begin(), second.bands.end());
  Indices lefts;
  std::ranges::set_union(first.lefts, second.lefts, std::back_inserter(lefts));
  return {std::move(first.bands), std::move(lefts)};
}

/// Greedily, by the places that they share. An odd one out is joined to no bands.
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
      std::ranges::set_intersection(groups[first].lefts, groups[first + apart].lefts,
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
    if (!taken[odd]) pairs.push_back(joined(groups[odd], {Indices(groups[odd].bands.size(), -1), {}}));
  }
}

Bundling from_groups(const std::vector<Group>& groups, const TileCount& count, Cut cut) {
  Bundling bundling;
  bundling.cut = cut;
  for (const Group& group : groups) {
    const auto first = std::ssize(bundling.steps);
    for (const int32_t left : group.lefts) bundling.steps.push_back({left, {-1, -1, -1, -1}});
    for (int slot = 0; slot < std::ssize(group.bands); ++slot) {
      const int32_t band = group.bands[slot];
      bundling.bands.push_back(band);
      if (band < 0) continue;
      for (int32_t tile = count.offsets[band]; tile < count.offsets[band + 1] && count.lefts[tile] >= 0;
           ++tile) {
        const auto place = std::ranges::lower_bound(group.lefts, count.lefts[tile]) - group.lefts.begin();
        bundling.steps[first + place].tiles[slot] = tile;
      }
    }
    bundling.offsets.push_back(static_cast<int32_t>(bundling.steps.size()));
  }
  return bundling;
}

}  // namespace

const Bundling& Bundling::of(const Context& context, const Pattern& pattern, Cut cut) {
  const TileCount& count = TileCount::of(context, pattern, cut);
  return pattern.format(context, "bundling", cut.config(), [&] {
    std::vector<Group> groups = each_alone(count);
    for (int units = cut.height; units < kBundleUnits; units *= 2) {
      std::vector<Group> pairs;
      for (size_t first = 0; first < groups.size(); first += kNeighbours)
        pair_up(std::span(groups).subspan(first, std::min<size_t>(kNeighbours, groups.size() - first)),
                pairs);
      groups = std::move(pairs);
    }
    return new Bundling(from_groups(groups, count, cut));
  });
}

Bundling Bundling::followed_by(const TileCount& gathered, int32_t first) const {
  Bundling whole;
  whole.cut = cut;
  whole.bands = bands;
  const int slots = kBundleUnits / cut.height;
  for (size_t bundle = 0; bundle + 1 < offsets.size(); ++bundle) {
    whole.steps.insert(whole.steps.end(), steps.begin() + offsets[bundle],
                       steps.begin() + offsets[bundle + 1]);
    for (int turn = 0; turn < gathered.lengths.front() * slots; ++turn) {
      const int32_t band = bands[bundle * slots + turn % slots];
      if (band < 0) continue;
      const int32_t tile = gathered.offsets[band] + turn / slots;
      if (tile >= gathered.offsets[band + 1] || gathered.lefts[tile] < 0) continue;
      whole.steps.push_back({kGathered, {-1, -1, -1, -1}});
      whole.steps.back().tiles[turn % slots] = first + tile;
    }
    whole.offsets.push_back(static_cast<int32_t>(whole.steps.size()));
  }
  return whole;
}

Indices Bundling::lengths() const {
  Indices all(offsets.size() - 1);
  for (size_t bundle = 0; bundle < all.size(); ++bundle) all[bundle] = offsets[bundle + 1] - offsets[bundle];
  std::ranges::sort(all, std::greater());
  return all;
}

Bundles::Bundles(const Bundling& bundling, const TileCount& count, const Pattern& pattern, bool in_place,
                 int64_t dense_stride) {
  const Cut cut = bundling.cut;
  const int in_band = cut.height / kQuarterUnits;
  std::vector<BundlesView::Quarter> quarters;
  std::vector<BundlesView::Step> steps;
  for (const Bundling::Step& step : bundling.steps) steps.push_back({step.left, 0, {-1, -1, -1, -1}});
  for (int64_t quarter = 0; quarter < std::ssize(bundling.bands) * in_band; ++quarter) {
    const int32_t band = bundling.bands[quarter / in_band];
    if (band < 0) {
      quarters.push_back({static_cast<int32_t>(pattern.rows()), 0});
      continue;
    }
    const int64_t top = int64_t{band} * cut.height;
    const auto down = static_cast<int32_t>(quarter % in_band * kQuarterUnits);
    const int32_t tiles_in_row = in_place ? count.offsets[band + 1] - count.offsets[band] : 1;
    const int32_t pitch = dense_stride > 0 ? static_cast<int32_t>(dense_stride) : cut.width * tiles_in_row;
    quarters.push_back({static_cast<int32_t>(top + down), pitch});
    for (int32_t at = bundling.offsets[quarter / 4]; at < bundling.offsets[quarter / 4 + 1]; ++at) {
      const int64_t tile = bundling.steps[at].tiles[quarter % 4 / in_band];
      if (tile < 0) continue;
      const int64_t corner = dense_stride > 0 ? top * dense_stride + count.lefts[tile]
                             : in_place
                                 ? pattern.host_indptr()[top] + (tile - count.offsets[band]) * cut.width
                                 : tile * cut.area();
      steps[at].sources[quarter % 4] = static_cast<int32_t>((corner + int64_t{down} * pitch) / 8);
      steps[at].halves |= 1 << quarter % 4 / 2;
    }
  }
  const Device device = pattern.device();
  view = {arrays_.hold(bundling.offsets, device), arrays_.hold(longest_first(bundling.offsets), device),
          arrays_.hold(quarters, device), arrays_.hold(steps, device)};
}

}  // namespace opsmith::sparse
