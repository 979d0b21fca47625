// Splits a listing into functions, whichever tool printed it.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "sass/instruction.h"
#include "sass/metadata.h"

namespace opsmith::sass {

struct Function {
  std::string symbol;
  std::string arch;
  std::vector<Instruction> code;
  std::unordered_map<std::string, int> labels;  ///< Maps a label to the next instruction's index.
};

struct Listing {
  std::vector<Function> functions;  ///< Each has at least one instruction.
  std::vector<std::string> source_files;
  Metadata metadata;
};

/// Throws std::invalid_argument, naming the line, for text that is not SASS.
Listing parse_listing(std::string_view text);

}  // namespace opsmith::sass
