#include "opsmith/cost.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "opsmith/h100.h"

namespace opsmith {
namespace {

constexpr int kAddedTerms = 5;

struct Factors {
  std::string_view model;
  double values[Cost::kTerms];
};

constexpr Factors kFitted[] = {
    {"", {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}},
#include "dispatch/fitted_factors.inc"
};
static_assert(std::ranges::is_sorted(kFitted, {}, &Factors::model));

/// A name that isn't there is tried without its last word.
const Factors& factors_of(std::string_view model) {
  const Factors* found = std::ranges::lower_bound(kFitted, model, {}, &Factors::model);
  if (found != std::end(kFitted) && found->model == model) return *found;
  const size_t dot = model.rfind('.');
  return factors_of(model.substr(0, dot == model.npos ? 0 : dot));
}

}  // namespace

Cost::Terms Cost::terms() const {
  using namespace h100;
  return {{kOverlappedLaunchSeconds, passes * kOverlappedLaunchSeconds, pass_bytes / kBytesPerSecond,
           trips * kTripSeconds, serial_clocks / kClockHertz, bytes / kBytesPerSecond,
           cached_bytes / kCachedBytesPerClock / kClockHertz, math_clocks / kClockHertz,
           issue_clocks / kClockHertz, shared_clocks / kClockHertz, latency_clocks / kClockHertz}};
}

double Cost::seconds() const {
  const Factors& factors = factors_of(model);
  const Terms alone = terms();
  double added = 0;
  double overlapped = 0;  // A smooth maximum exceeds the slowest more as the others come close to it.
  for (int i = 0; i < kTerms; ++i) {
    const double term = factors.values[i] * alone.seconds[i];
    if (i < kAddedTerms) {
      added += term;
    } else {
      overlapped += term * term * term * term;
    }
  }
  return added + std::sqrt(std::sqrt(overlapped));
}

}  // namespace opsmith
