#include "used_columns.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace opsmith::sparse {
namespace {

constexpr Tiling kAnyEntry{UsedColumns::kSide, UsedColumns::kSide};

/// Removes the blocks, and renumbers each row block's remaining columns from 0. It returns their original
/// indices, padded to whole tiles for each row block.
Indices compact_columns(Entries& entries, Tiling blocks) {
  remove_tiles(entries, blocks);
  Indices used;
  Indices new_indices(entries.columns, -1);
  for (int64_t row_offset = 0; row_offset < entries.rows(); row_offset += kAnyEntry.height) {
    const auto start = entries.indices.begin();
    const std::span row_block(
        start + entries.indptr[row_offset],
        start + entries.indptr[std::min(row_offset + kAnyEntry.height, entries.rows())]);
    Indices own;
    for (const int32_t column : row_block) {
      if (std::exchange(new_indices[column], 0) < 0) own.push_back(column);
    }
    std::ranges::sort(own);
    for (int32_t new_index = 0; new_index < std::ssize(own); ++new_index)
      new_indices[own[new_index]] = new_index;
    for (int32_t& column : row_block) column = new_indices[column];
    for (const int32_t column : own) new_indices[column] = -1;
    own.resize(round_up(std::max<int64_t>(std::ssize(own), 1), kAnyEntry.width), -1);
    used.insert(used.end(), own.begin(), own.end());
  }
  return used;
}

}  // namespace

const GatherSchedule& GatherSchedule::of(const Context& context, const Pattern& pattern, Tiling tiling) {
  require_canonical(pattern);
  const RowGrouping& of_blocks = RowGrouping::of(context, pattern, tiling);
  const int64_t blocks = TileCount::of(context, pattern, tiling).tiles;
  return pattern.format(context, "gathering", tiling.config(), [&] {
    Entries entries(pattern);
    compact_columns(entries, tiling);
    const TileCount count(entries, kAnyEntry);
    require(blocks + count.tiles < kLargestCount, "it has too many tiles");
    GatherSchedule made;
    made.blocks = blocks;
    made.gathered = count.tiles;
    made.grouping = of_blocks.followed_by(count, static_cast<int32_t>(blocks));
    return new GatherSchedule(std::move(made));
  });
}

const UsedColumns& UsedColumns::of(const Context& context, const Pattern& pattern, Tiling tiling) {
  const GatherSchedule& gathering = GatherSchedule::of(context, pattern, tiling);
  const TileCount& blocks = TileCount::of(context, pattern, tiling);
  return pattern.format(context, "used columns", tiling.config(), [&] {
    Entries entries(pattern);
    const Indices used = compact_columns(entries, tiling);
    // Tiles need a line's entries to follow one another, and a block may lie between two of these.
    const Indices positions = entries.positions;
    std::iota(entries.positions.begin(), entries.positions.end(), 0);
    return new UsedColumns(entries, positions, used, gathering, blocks, pattern);
  });
}

UsedColumns::UsedColumns(const Entries& compacted, const Indices& positions, const Indices& used,
                         const GatherSchedule& gathering, const TileCount& blocks, const Pattern& pattern)
    : gathered(compacted, kAnyEntry, pattern.device()),
      row_groups(gathering.grouping, blocks, pattern, false) {
  const auto& steps = gathering.grouping.steps;
  Indices by_step((steps.size() + kSpareSteps) * kSide, -1);
  for (int64_t at = 0; at < std::ssize(steps); ++at) {
    if (steps[at].column_offset != kGathered) continue;
    const int64_t tile = std::ranges::max(steps[at].tiles) - gathering.blocks;
    std::copy_n(used.begin() + tile * kSide, kSide, by_step.begin() + at * kSide);
  }
  this->positions = arrays_.hold(positions, pattern.device());
  columns = arrays_.hold(by_step, pattern.device());
}

}  // namespace opsmith::sparse
