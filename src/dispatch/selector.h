#pragma once

#include <string>
#include <string_view>

#include "opsmith/kernel.h"

namespace opsmith {

inline std::string_view family_of(std::string_view kernel) { return kernel.substr(0, kernel.find('.')); }
inline std::string_view family_of(const Kernel& kernel) { return family_of(kernel.info.name); }

/// The parsed form of a `kernel=` argument.
struct Selector {
  std::string name;  ///< a family or a kernel; empty for all
  Config settings;

  explicit Selector(std::string_view text) : name(text.substr(0, text.find(':'))) {
    if (name.size() < text.size())
      settings = Config::parse(std::string(text.substr(name.size() + 1)).c_str());
  }

  bool allows(std::string_view kernel) const {
    return name.empty() || kernel == name || family_of(kernel) == name;
  }
  bool allows(const Kernel& kernel) const { return allows(kernel.info.name); }
};

}  // namespace opsmith
