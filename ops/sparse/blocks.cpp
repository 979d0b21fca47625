#include "blocks.h"

#include <algorithm>
#include <map>

namespace opsmith::sparse {
namespace {

/// Calls `visit(column, place)` for each stretch of a row's entries that fills the width of a block.
template <class Visit>
void for_each_run(const Indices& indices, int64_t begin, int64_t end, const Visit& visit) {
  const auto apart = [](int32_t left, int32_t right) { return right - left != 1; };
  for (int64_t at = begin; at + kBlockWidth <= end; ++at) {
    const std::span run(&indices[at], kBlockWidth);
    if (run[0] % kBlockWidth == 0 && std::ranges::adjacent_find(run, apart) == run.end())
      visit(run[0], static_cast<int32_t>(at));
  }
}

}  // namespace

FullBlocks::FullBlocks(const Indices& indptr, const Indices& indices, int height) {
  for (int64_t top = 0; top + height < std::ssize(indptr); top += height) {
    // By column, with the starts of the rows that have filled it so far.
    std::map<int32_t, Indices> candidates;
    for (int row = 0; row < height && (row == 0 || !candidates.empty()); ++row) {
      for_each_run(indices, indptr[top + row], indptr[top + row + 1], [&](int32_t column, int32_t place) {
        if (Indices& found = candidates[column]; std::ssize(found) == row) found.push_back(place);
      });
      std::erase_if(candidates, [&](const auto& each) { return std::ssize(each.second) <= row; });
    }
    for (const auto& [column, found] : candidates) {
      columns.push_back(column);
      starts.insert(starts.end(), found.begin(), found.end());
    }
    offsets.push_back(static_cast<int32_t>(columns.size()));
  }
}

}  // namespace opsmith::sparse
