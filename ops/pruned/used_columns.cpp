#include "used_columns.h"

#include <algorithm>
#include <span>
#include <utility>

namespace opsmith::sparse {
namespace {

constexpr Cut kCut = UsedColumns::kCut;

/// Numbers each band's columns afresh. It gives their old numbers, with each band's padded to whole tiles.
Indices close_up(Entries& entries) {
  Indices used;
  Indices places(entries.columns, -1);
  for (int64_t top = 0; top < entries.rows(); top += kCut.height) {
    const auto start = entries.indices.begin();
    const std::span band(start + entries.indptr[top],
                         start + entries.indptr[std::min(top + kCut.height, entries.rows())]);
    Indices own;
    for (const int32_t column : band) {
      if (std::exchange(places[column], 0) < 0) own.push_back(column);
    }
    std::ranges::sort(own);
    for (int32_t place = 0; place < std::ssize(own); ++place) places[own[place]] = place;
    for (int32_t& column : band) column = places[column];
    for (const int32_t column : own) places[column] = -1;
    own.resize(round_up(std::max<int64_t>(std::ssize(own), 1), kCut.width));
    used.insert(used.end(), own.begin(), own.end());
  }
  used.resize(used.size() + size_t{UsedColumns::kSpareTiles} * kCut.width);
  return used;
}

}  // namespace

const TileCount& UsedColumns::count(const Context& context, const Pattern& pattern) {
  require_canonical(pattern);
  return pattern.format(context, "count of used columns", {}, [&] {
    Entries entries(pattern);
    close_up(entries);
    return new TileCount(entries, kCut);
  });
}

const UsedColumns& UsedColumns::of(const Context& context, const Pattern& pattern) {
  return pattern.format(context, "used columns", {}, [&] {
    Entries entries(pattern);
    const Indices used = close_up(entries);
    return new UsedColumns(entries, used, TileCount(entries, kCut), pattern);
  });
}

UsedColumns::UsedColumns(const Entries& closed_up, const Indices& used, const TileCount& count,
                         const Pattern& pattern)
    : tiles(closed_up, kCut, pattern.device()),
      bundles(Bundling::in_order(count, kCut), count, pattern, false) {
  columns = arrays_.hold(used, pattern.device());
}

}  // namespace opsmith::sparse
