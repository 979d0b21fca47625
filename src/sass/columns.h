// Finds the instruction among the columns that disassemblers, profilers and debuggers print around it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sass/instruction.h"

namespace opsmith::sass {

/// Rewrites a CSV row with tabs between its cells and no-break spaces as spaces, and drops colour codes.
std::string plain_columns(std::string_view line);

/// Returns the line's instruction, with its address if the line gives one.
std::optional<Instruction> read_instruction_line(std::string_view line);

}  // namespace opsmith::sass
