#include "opsmith/sparse/tiles.h"

#include <algorithm>
#include <numeric>

namespace opsmith::sparse {
namespace {

/// Goes through the bands, and knows which tiles the cut takes of the present one.
class BandWalk {
 public:
  BandWalk(const Entries& entries, Cut cut)
      : entries_(entries), cut_(cut), fills_(ceil_div(entries.columns, cut.width)) {}

  bool next() {
    for (const int32_t across : touched_) fills_[across] = 0;
    touched_.clear();
    taken.clear();
    top = bottom;
    bottom = std::min<int64_t>(top + cut_.height, entries_.rows());
    for (int32_t at = entries_.indptr[top]; at < entries_.indptr[bottom]; ++at) {
      const int32_t across = entries_.indices[at] / cut_.width;
      if (fills_[across]++ == 0) touched_.push_back(across);
    }
    if (cut_.least == 0) {
      taken.resize(fills_.size());
      std::iota(taken.begin(), taken.end(), 0);
    } else {
      std::ranges::copy_if(touched_, std::back_inserter(taken),
                           [&](int32_t across) { return fills_[across] >= cut_.least; });
      std::ranges::sort(taken);
    }
    return top < bottom;
  }

  int32_t fill(int32_t across) const { return fills_[across]; }
  bool takes(int32_t column) const { return fills_[column / cut_.width] >= cut_.least; }

  int64_t top = 0;
  int64_t bottom = 0;
  Indices taken;  ///< the tiles' places across the band, in order

 private:
  const Entries& entries_;
  Cut cut_;
  Indices fills_;
  Indices touched_;
};

}  // namespace

Cut Cut::from(const Config& config) {
  const int64_t height = config["height"];
  const int64_t width = config["width"];
  const int64_t least = config["least"];
  require(height >= 1 && height <= 256 && width >= 8 && width <= 64 && width % 8 == 0 && least >= 0 &&
              least <= height * width,
          "configuration ", config.text(), " is out of range");
  return {static_cast<int>(height), static_cast<int>(width), static_cast<int>(least)};
}

const TileCount& TileCount::of(const Context& context, const Pattern& pattern, Cut cut) {
  return pattern.format(context, "tile count", cut.config(),
                        [&] { return new TileCount(Entries(pattern), cut); });
}

TileCount::TileCount(const Entries& all, Cut cut) {
  for (BandWalk band(all, cut); band.next();) {
    for (const int32_t across : band.taken) {
      lefts.push_back(across * cut.width);
      entries += band.fill(across);
    }
    if (band.taken.empty()) lefts.push_back(-1);
    empty_bands += band.taken.empty();
    tiles = std::ssize(lefts);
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

void remove_tiles(Entries& entries, Cut cut) {
  std::vector<bool> taken(entries.indices.size());
  for (BandWalk band(entries, cut); band.next();) {
    for (int32_t at = entries.indptr[band.top]; at < entries.indptr[band.bottom]; ++at)
      taken[at] = band.takes(entries.indices[at]);
  }
  entries.remove(taken);
}

const Tiles& Tiles::of(const Context& context, const Pattern& pattern, Cut cut) {
  return pattern.format(context, "tiles", cut.config(),
                        [&] { return new Tiles(Entries(pattern), cut, pattern.device()); });
}

Tiles::Tiles(const Entries& entries, Cut cut, Device device) {
  Indices offsets{0}, tops, lefts, starts;
  std::vector<uint64_t> masks;
  Indices tile_at(ceil_div(entries.columns, cut.width));
  for (BandWalk band(entries, cut); band.next();) {
    require(std::ssize(lefts) + std::ssize(band.taken) < kLargestCount / cut.height, "it has too many tiles");
    for (const int32_t across : band.taken) {
      tile_at[across] = static_cast<int32_t>(lefts.size());
      lefts.push_back(across * cut.width);
    }
    if (band.taken.empty()) lefts.push_back(0);
    offsets.push_back(static_cast<int32_t>(lefts.size()));
    tops.resize(lefts.size(), static_cast<int32_t>(band.top));
    masks.resize(lefts.size() * cut.height);
    starts.resize(masks.size());
    for (int64_t row = band.top; row < band.bottom; ++row) {
      for (int32_t at = entries.indptr[row]; at < entries.indptr[row + 1]; ++at) {
        const int32_t column = entries.indices[at];
        if (!band.takes(column)) continue;
        const int64_t line = int64_t{tile_at[column / cut.width]} * cut.height + row - band.top;
        if (masks[line] == 0) starts[line] = entries.positions[at];
        masks[line] |= uint64_t{1} << column % cut.width;
      }
    }
  }

  const Indices bands = longest_first(offsets);
  view = {.cut = cut,
          .band_count = static_cast<int32_t>(bands.size()),
          .count = offsets.back(),
          .offsets = arrays_.hold(offsets, device),
          .longest_first = arrays_.hold(bands, device),
          .tops = arrays_.hold(tops, device),
          .lefts = arrays_.hold(lefts, device),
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
