#include "opsmith/device/band_deal.h"

#include <algorithm>

#include "opsmith/error.h"

namespace opsmith::sparse {
namespace {

constexpr uint32_t kShifts = 8;
constexpr uint32_t kRoundsThatEvenOut = 64;

double busiest(const BandDeal& deal, const Indices& lengths, double overhead) {
  double most = 0;
  for (uint32_t block = 0; block < deal.blocks; ++block) {
    double load = 0;
    for (uint32_t round = 0; deal.item(block, round) < deal.items; ++round)
      load += lengths[deal.rank(deal.item(block, round))] + overhead;
    most = std::max(most, load);
  }
  return most;
}

}  // namespace

BandDeal BandDeal::fairest(const Indices& lengths, int64_t groups, int multiprocessors, double overhead) {
  const int64_t all = groups * std::ssize(lengths);
  require(all > 0 && all < 1 << 28, "it has ", all, " bands to deal out, but takes from 1 to 2^28");
  const auto items = static_cast<uint32_t>(all);
  const uint32_t most = std::min<uint32_t>(items, multiprocessors);
  BandDeal best{items, static_cast<uint32_t>(lengths.size()), most, 0};
  if (items > kRoundsThatEvenOut * most) return best;
  double least = busiest(best, lengths, overhead);
  for (const uint32_t blocks : {most, static_cast<uint32_t>(ceil_div(items, ceil_div(items, most)))}) {
    for (uint32_t shift = 0; shift < kShifts; ++shift) {
      const BandDeal deal{items, best.bands, blocks, shift};
      if (const double load = busiest(deal, lengths, overhead); load < least) {
        best = deal;
        least = load;
      }
    }
  }
  return best;
}

}  // namespace opsmith::sparse
