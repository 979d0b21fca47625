#pragma once

#include <string>

#include "opsmith/problem.h"

namespace opsmith {

/// Appends bytes that are equal exactly when the problems are.
void encode(const Problem& problem, std::string& bytes);

}  // namespace opsmith
