#pragma once

#include "opsmith/tuning.h"

namespace opsmith::tune {

/// Checks and times the candidates for a completed problem, and returns their trials, best first. The
/// context's stream must be otherwise idle. The finalists include the best of each family that comes close.
std::vector<Trial> autotune(const Context& context, const Problem& problem, const Call* call,
                            std::string_view selector);

const char* name_of(Trial::Outcome outcome);

}  // namespace opsmith::tune
