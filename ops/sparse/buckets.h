// The settings of hyb and ELL that are worth offering for a matrix.
#pragma once

#include <algorithm>

#include "estimate.h"

namespace opsmith::sparse {

inline constexpr int kWidestBucket = 1024;

/// Calls `offer(storage, steps)` for each, with its distance from the one that should suit the matrix best:
/// as many partitions as let L2 hold a tile of x, and buckets as wide as the schedule's pieces.
template <class Offer>
void for_each_hyb(const Problem& problem, const Offer& offer) {
  constexpr double kTileRowsInL2 = 200e3;
  const auto& pattern = problem.prepared<Pattern>("A");
  const double best_partitions =
      std::clamp(static_cast<double>(pattern.columns()) / kTileRowsInL2, 1.0, 16.0);
  const int best_width = std::min(Schedule::suited_to(problem).piece, kWidestBucket);
  for (int partitions = 1; partitions <= 16; partitions *= 2) {
    for (int widest = 2; widest <= kWidestBucket; widest *= 2) {
      offer(Storage{partitions, widest},
            1.5 * steps_between(best_partitions, partitions) + 2 * steps_between(best_width, widest));
    }
  }
}

/// The same for ELL, whose best width is the average row's. Widths that are mostly padding are left out.
template <class Offer>
void for_each_ell(const Problem& problem, const Offer& offer) {
  const auto& pattern = problem.prepared<Pattern>("A");
  const int64_t average = std::max<int64_t>(pattern.nnz() / std::max<int64_t>(pattern.rows(), 1), 2);
  for (int width = 2; width <= kWidestBucket; width *= 2) {
    if (width <= 16 * average || pattern.rows() * width <= 1 << 20)
      offer(Storage{1, width, true}, 2 * steps_between(static_cast<double>(average), width));
  }
}

inline Config config_of(const Storage& storage) {
  if (storage.ell) return {{"width", storage.widest}};
  return {{"partitions", storage.partitions}, {"widest", storage.widest}};
}

inline Storage storage_of(const Config& config) {
  if (config.has("width")) return {1, static_cast<int>(config["width"]), true};
  return {static_cast<int>(config["partitions"]), static_cast<int>(config["widest"])};
}

}  // namespace opsmith::sparse
