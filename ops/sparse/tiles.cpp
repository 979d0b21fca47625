#include "opsmith/sparse/tiles.h"

#include <algorithm>
#include <numeric>

namespace opsmith::sparse {
namespace {

/// Iterates over the row blocks, and finds which tiles the tiling selects in each.
class RowBlockIterator {
 public:
  RowBlockIterator(const Entries& entries, Tiling tiling)
      : entries_(entries), tiling_(tiling), fills_(ceil_div(entries.columns, tiling.width)) {}

  bool next() {
    for (const int32_t across : touched_) fills_[across] = 0;
    touched_.clear();
    taken.clear();
    top = bottom;
    bottom = std::min<int64_t>(top + tiling_.height, entries_.rows());
    for (int32_t at = entries_.indptr[top]; at < entries_.indptr[bottom]; ++at) {
      const int32_t across = entries_.indices[at] / tiling_.width;
      if (fills_[across]++ == 0) touched_.push_back(across);
    }
    if (tiling_.least == 0) {
      taken.resize(fills_.size());
      std::iota(taken.begin(), taken.end(), 0);
    } else {
      std::ranges::copy_if(touched_, std::back_inserter(taken),
                           [&](int32_t across) { return fills_[across] >= tiling_.least; });
      std::ranges::sort(taken);
    }
    return top < bottom;
  }

  int32_t fill(int32_t across) const { return fills_[across]; }
  bool takes(int32_t column) const { return fills_[column / tiling_.width] >= tiling_.least; }

  int64_t top = 0;
  int64_t bottom = 0;
  Indices taken;  ///< the selected tiles' column indices, in order

 private:
  const Entries& entries_;
  Tiling tiling_;
  Indices fills_;
  Indices touched_;
};

constexpr uint32_t kShifts = 8;
constexpr uint32_t kRoundsThatEvenOut = 64;

double busiest(const device::RowBlockScheduler& scheduler, const Indices& lengths, double overhead) {
  double most = 0;
  for (uint32_t cta = 0; cta < scheduler.ctas; ++cta) {
    double load = 0;
    for (uint32_t round = 0; scheduler.item(cta, round) < scheduler.items; ++round)
      load += lengths[scheduler.rank(scheduler.item(cta, round))] + overhead;
    most = std::max(most, load);
  }
  return most;
}

}  // namespace

device::RowBlockScheduler balance_row_blocks(const Indices& lengths, int64_t batches, int multiprocessors,
                                             double overhead) {
  const int64_t all = batches * std::ssize(lengths);
  require(all > 0 && all < 1 << 28, "it has ", all, " row blocks to schedule, but takes from 1 to 2^28");
  const auto items = static_cast<uint32_t>(all);
  const uint32_t most = std::min<uint32_t>(items, multiprocessors);
  device::RowBlockScheduler best{items, static_cast<uint32_t>(lengths.size()), most, 0};
  if (items > kRoundsThatEvenOut * most) return best;
  double least = busiest(best, lengths, overhead);
  for (const uint32_t ctas : {most, static_cast<uint32_t>(ceil_div(items, ceil_div(items, most)))}) {
    for (uint32_t shift = 0; shift < kShifts; ++shift) {
      const device::RowBlockScheduler scheduler{items, best.row_blocks, ctas, shift};
      if (const double load = busiest(scheduler, lengths, overhead); load < least) {
        best = scheduler;
        least = load;
      }
    }
  }
  return best;
}

Tiling Tiling::from(const Config& config) {
  const int64_t height = config["height"];
  const int64_t width = config["width"];
  const int64_t least = config["least"];
  require(height >= 1 && height <= 256 && width >= 8 && width <= 64 && width % 8 == 0 && least >= 0 &&
              least <= height * width,
          "configuration ", config.text(), " is out of range");
  return {static_cast<int>(height), static_cast<int>(width), static_cast<int>(least)};
}

const TileCount& TileCount::of(const Context& context, const Pattern& pattern, Tiling tiling) {
  return pattern.format(context, "tile count", tiling.config(),
                        [&] { return new TileCount(Entries(pattern), tiling); });
}

TileCount::TileCount(const Entries& all, Tiling tiling) {
  for (RowBlockIterator row_block(all, tiling); row_block.next();) {
    for (const int32_t across : row_block.taken) {
      column_offsets.push_back(across * tiling.width);
      entries += row_block.fill(across);
    }
    if (row_block.taken.empty()) column_offsets.push_back(-1);
    empty_row_blocks += row_block.taken.empty();
    tiles = std::ssize(column_offsets);
    require(tiles < kLargestCount, "it has too many tiles");
    lengths.push_back(static_cast<int32_t>(tiles - offsets.back()));
    offsets.push_back(static_cast<int32_t>(tiles));
  }
  std::ranges::sort(lengths, std::greater());
}

Indices longest_first(const Indices& offsets) {
  Indices order(offsets.size() - 1);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t at) { return offsets[at + 1] - offsets[at]; });
  return order;
}

void remove_tiles(Entries& entries, Tiling tiling) {
  std::vector<bool> taken(entries.indices.size());
  for (RowBlockIterator row_block(entries, tiling); row_block.next();) {
    for (int32_t at = entries.indptr[row_block.top]; at < entries.indptr[row_block.bottom]; ++at)
      taken[at] = row_block.takes(entries.indices[at]);
  }
  entries.remove(taken);
}

const Tiles& Tiles::of(const Context& context, const Pattern& pattern, Tiling tiling) {
  return pattern.format(context, "tiles", tiling.config(),
                        [&] { return new Tiles(Entries(pattern), tiling, pattern.device()); });
}

Tiles::Tiles(const Entries& entries, Tiling tiling, Device device) {
  Indices offsets{0}, row_offsets, column_offsets, starts;
  std::vector<uint64_t> masks;
  Indices tile_at(ceil_div(entries.columns, tiling.width));
  for (RowBlockIterator row_block(entries, tiling); row_block.next();) {
    require(std::ssize(column_offsets) + std::ssize(row_block.taken) < kLargestCount / tiling.height,
            "it has too many tiles");
    for (const int32_t across : row_block.taken) {
      tile_at[across] = static_cast<int32_t>(column_offsets.size());
      column_offsets.push_back(across * tiling.width);
    }
    if (row_block.taken.empty()) column_offsets.push_back(0);
    offsets.push_back(static_cast<int32_t>(column_offsets.size()));
    row_offsets.resize(column_offsets.size(), static_cast<int32_t>(row_block.top));
    masks.resize(column_offsets.size() * tiling.height);
    starts.resize(masks.size());
    for (int64_t row = row_block.top; row < row_block.bottom; ++row) {
      for (int32_t at = entries.indptr[row]; at < entries.indptr[row + 1]; ++at) {
        const int32_t column = entries.indices[at];
        if (!row_block.takes(column)) continue;
        const int64_t line = int64_t{tile_at[column / tiling.width]} * tiling.height + row - row_block.top;
        if (masks[line] == 0) starts[line] = entries.positions[at];
        masks[line] |= uint64_t{1} << column % tiling.width;
      }
    }
  }

  const Indices row_blocks = longest_first(offsets);
  view = {.tiling = tiling,
          .row_block_count = static_cast<int32_t>(row_blocks.size()),
          .count = offsets.back(),
          .offsets = arrays_.hold(offsets, device),
          .longest_first = arrays_.hold(row_blocks, device),
          .row_offsets = arrays_.hold(row_offsets, device),
          .column_offsets = arrays_.hold(column_offsets, device),
          .masks = arrays_.hold(masks, device),
          .starts = arrays_.hold(starts, device)};
}

void require_canonical(const Pattern& pattern) {
  require(pattern.canonical(), "the matrix has a row whose columns are unsorted or repeated");
}

void require_modest(const Problem& problem, const char* what, double bytes) {
  const double allowed = (32 << 20) + 2 * problem.bytes();
  require(bytes <= allowed, what, " would take ", static_cast<int64_t>(bytes / (1 << 20)),
          " MiB, which is over 32 MiB plus twice the operands");
}

}  // namespace opsmith::sparse
