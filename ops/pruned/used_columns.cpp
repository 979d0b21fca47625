#include "used_columns.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace opsmith::sparse {
namespace {

constexpr Cut kAnyEntry{UsedColumns::kSide, UsedColumns::kSide};

/// Removes the blocks, and numbers each band's remaining columns afresh. It gives their old numbers, with
/// each band's padded to whole tiles.
Indices close_up(Entries& entries, Cut blocks) {
  remove_tiles(entries, blocks);
  Indices used;
  Indices places(entries.columns, -1);
  for (int64_t top = 0; top < entries.rows(); top += kAnyEntry.height) {
    const auto start = entries.indices.begin();
    const std::span band(start + entries.indptr[top],
                         start + entries.indptr[std::min(top + kAnyEntry.height, entries.rows())]);
    Indices own;
    for (const int32_t column : band) {
      if (std::exchange(places[column], 0) < 0) own.push_back(column);
    }
    std::ranges::sort(own);
    for (int32_t place = 0; place < std::ssize(own); ++place) places[own[place]] = place;
    for (int32_t& column : band) column = places[column];
    for (const int32_t column : own) places[column] = -1;
    own.resize(round_up(std::max<int64_t>(std::ssize(own), 1), kAnyEntry.width), -1);
    used.insert(used.end(), own.begin(), own.end());
  }
  return used;
}

}  // namespace

const Gathering& Gathering::of(const Context& context, const Pattern& pattern, Cut cut) {
  require_canonical(pattern);
  const Bundling& of_blocks = Bundling::of(context, pattern, cut);
  const int64_t blocks = TileCount::of(context, pattern, cut).tiles;
  return pattern.format(context, "gathering", cut.config(), [&] {
    Entries entries(pattern);
    close_up(entries, cut);
    const TileCount count(entries, kAnyEntry);
    require(blocks + count.tiles < kLargestCount, "it has too many tiles");
    Gathering made;
    made.blocks = blocks;
    made.gathered = count.tiles;
    made.bundling = of_blocks.followed_by(count, static_cast<int32_t>(blocks));
    return new Gathering(std::move(made));
  });
}

const UsedColumns& UsedColumns::of(const Context& context, const Pattern& pattern, Cut cut) {
  const Gathering& gathering = Gathering::of(context, pattern, cut);
  const TileCount& blocks = TileCount::of(context, pattern, cut);
  return pattern.format(context, "used columns", cut.config(), [&] {
    Entries entries(pattern);
    const Indices used = close_up(entries, cut);
    // Tiles need a line's entries to follow one another, and a block may lie between two of these.
    const Indices positions = entries.positions;
    std::iota(entries.positions.begin(), entries.positions.end(), 0);
    return new UsedColumns(entries, positions, used, gathering, blocks, pattern);
  });
}

UsedColumns::UsedColumns(const Entries& closed_up, const Indices& positions, const Indices& used,
                         const Gathering& gathering, const TileCount& blocks, const Pattern& pattern)
    : gathered(closed_up, kAnyEntry, pattern.device()), bundles(gathering.bundling, blocks, pattern, false) {
  const auto& steps = gathering.bundling.steps;
  Indices by_step((steps.size() + kSpareSteps) * kSide, -1);
  for (int64_t at = 0; at < std::ssize(steps); ++at) {
    if (steps[at].left != kGathered) continue;
    const int64_t tile = std::ranges::max(steps[at].tiles) - gathering.blocks;
    std::copy_n(used.begin() + tile * kSide, kSide, by_step.begin() + at * kSide);
  }
  this->positions = arrays_.hold(positions, pattern.device());
  columns = arrays_.hold(by_step, pattern.device());
}

}  // namespace opsmith::sparse
