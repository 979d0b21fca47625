#include "opsmith/device/row_block_scheduler.h"

#include <algorithm>

#include "opsmith/error.h"

namespace opsmith::sparse {
namespace {

constexpr uint32_t kShifts = 8;
constexpr uint32_t kRoundsThatEvenOut = 64;

double busiest(const RowBlockScheduler& scheduler, const Indices& lengths, double overhead) {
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

RowBlockScheduler RowBlockScheduler::balanced(const Indices& lengths, int64_t batches, int multiprocessors,
                                              double overhead) {
  const int64_t all = batches * std::ssize(lengths);
  require(all > 0 && all < 1 << 28, "it has ", all, " row blocks to schedule, but takes from 1 to 2^28");
  const auto items = static_cast<uint32_t>(all);
  const uint32_t most = std::min<uint32_t>(items, multiprocessors);
  RowBlockScheduler best{items, static_cast<uint32_t>(lengths.size()), most, 0};
  if (items > kRoundsThatEvenOut * most) return best;
  double least = busiest(best, lengths, overhead);
  for (const uint32_t ctas : {most, static_cast<uint32_t>(ceil_div(items, ceil_div(items, most)))}) {
    for (uint32_t shift = 0; shift < kShifts; ++shift) {
      const RowBlockScheduler scheduler{items, best.row_blocks, ctas, shift};
      if (const double load = busiest(scheduler, lengths, overhead); load < least) {
        best = scheduler;
        least = load;
      }
    }
  }
  return best;
}

}  // namespace opsmith::sparse
