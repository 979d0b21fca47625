#pragma once

#include <string>

namespace opsmith::sass {

/// Returns the C++ name of a mangled symbol, and any other symbol unchanged.
std::string demangle(const std::string& symbol);

}  // namespace opsmith::sass
