// A likeness says which other problems a winner may serve. Its text is "<kind>/<sizes>". The kind is a digest
// of all that must be equal. Each size is three hexadecimal digits, in sixteenths of a doubling.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "opsmith/problem.h"

namespace opsmith::tune {

/// Of a completed problem. It is empty if only an equal problem would be alike.
std::string likeness_of(const Problem& problem, const std::string& device);

/// Whether the text has the form of one, and so is safe as a path.
bool is_likeness(std::string_view text);

/// How far apart two problems are, or nothing if one's winner shouldn't serve the other.
std::optional<int> distance_between(std::string_view first, std::string_view second);

}  // namespace opsmith::tune
