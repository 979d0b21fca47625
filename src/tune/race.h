#pragma once

#include "opsmith/tuning.h"

namespace opsmith::tune {

/// Checks and times the candidates for a completed problem, and returns their trials, best first. The
/// context's stream must be the race's alone. Each family that comes near the winner has its best among the
/// finalists.
std::vector<Trial> run_race(const Context& context, const Problem& problem, const Call* call,
                            std::string_view selector);

const char* name_of(Trial::Outcome outcome);

}  // namespace opsmith::tune
