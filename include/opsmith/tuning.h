// Autotuning: kernels race on a problem. Most programs need only `ScopedModes({.tuning = true})`, and every
// program uses the winners stored under OPSMITH_CACHE.
#pragma once

#include <string_view>

#include "opsmith/decision.h"

namespace opsmith {

/// How one candidate did in a race.
struct Trial {
  enum class Outcome : uint8_t {
    finalist,  ///< checked, and timed with care
    slower,    ///< checked, and timed briefly
    skipped,   ///< never run, since it couldn't win
    declined,  ///< it had no plan after all
    failed,    ///< its output was wrong, or it didn't run
  };

  Candidate candidate;
  Outcome outcome = Outcome::skipped;
  double seconds = 0;  ///< of one call; 0 if it wasn't timed
  std::string reason;  ///< why it wasn't timed
};

/// Races the kernels that `selector` allows on scratch tensors, whatever is stored, and stores the result.
/// The trials come best first: the first is the winner if it is a finalist.
std::vector<Trial> race(const Context& context, const Call& call, std::string_view selector = {});

}  // namespace opsmith
