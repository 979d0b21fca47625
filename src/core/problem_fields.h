#pragma once

#include <string>

#include "opsmith/problem.h"

namespace opsmith {

/// Appends bytes that are equal exactly when the problems are.
void encode(const Problem& problem, std::string& bytes);
/// Writes one argument as the problem's text has it.
void write_argument(Text& text, const Problem& problem, int index);

}  // namespace opsmith
