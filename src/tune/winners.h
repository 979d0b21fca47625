// What the store's entries mean for this process: which are stale, and whose winner can run.
#pragma once

#include <optional>

#include "opsmith/tuning.h"

namespace opsmith::tune {

/// Stores the finalists of a race among the kernels that `selector` allows.
void store_winners(const Problem& problem, std::string_view selector, const std::vector<Trial>& trials);

/// The best stored candidate that `selector` allows, with its measured time as its estimate. With
/// `against_all`, only from a race that every allowed kernel entered as it is now.
std::optional<Candidate> stored_winner(const Problem& problem, std::string_view selector, bool against_all);
/// The same for the nearest problem that has one. Its configuration may not suit this problem.
std::optional<Candidate> nearby_winner(const Problem& problem, std::string_view selector, bool against_all);

}  // namespace opsmith::tune
