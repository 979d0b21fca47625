#pragma once

#include <string>

namespace opsmith::sass {

/// The C++ name of a mangled symbol; any other symbol as it is.
std::string demangle(const std::string& symbol);

}  // namespace opsmith::sass
