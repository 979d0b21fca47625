#include "host.h"

#include <numeric>

namespace opsmith::sparse {

Grouped group_by(const Indices& keys, int64_t key_count) {
  Grouped grouped{Indices(key_count + 1), Indices(keys.size())};
  for (const int32_t key : keys) ++grouped.offsets[key + 1];
  std::partial_sum(grouped.offsets.begin(), grouped.offsets.end(), grouped.offsets.begin());
  // Each thread reads every key, and places only those of its own range.
  in_parallel(key_count, std::ssize(keys), [&](int64_t first, int64_t last) {
    Indices next(grouped.offsets.begin() + first, grouped.offsets.begin() + last);
    for (int32_t item = 0; item < std::ssize(keys); ++item) {
      const auto place = static_cast<uint64_t>(keys[item] - first);
      if (place < next.size()) grouped.order[next[place]++] = item;
    }
  });
  return grouped;
}

Indices expand_rows(const Indices& indptr) {
  Indices rows(indptr.back());
  for (int32_t row = 0; row + 1 < std::ssize(indptr); ++row)
    std::fill(rows.begin() + indptr[row], rows.begin() + indptr[row + 1], row);
  return rows;
}

}  // namespace opsmith::sparse
