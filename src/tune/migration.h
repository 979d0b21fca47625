// Release 0.1.0 stored a layer that saves its sums as a problem of a separate operator.
#pragma once

#include <optional>

#include "tune/entry.h"

namespace opsmith::tune {

/// The text under which that release stored this problem, if it differs.
std::optional<std::string> former_text_of(const std::string& problem);
/// An entry that was stored under such a text, with today's problem and kernel names.
Entry migrated(Entry entry, const std::string& problem);

}  // namespace opsmith::tune
