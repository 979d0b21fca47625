#pragma once

#include <string>
#include <string_view>

#include "opsmith/kernel.h"

namespace opsmith {

/// The parsed form of a `kernel=` argument.
struct Selector {
  std::string name;  ///< a family or a kernel; empty for all
  Config settings;

  explicit Selector(std::string_view text) : name(text.substr(0, text.find(':'))) {
    if (name.size() < text.size())
      settings = Config::parse(std::string(text.substr(name.size() + 1)).c_str());
  }

  bool allows(const Kernel& kernel) const {
    const std::string_view full = kernel.info.name;
    return name.empty() || full == name || full.substr(0, full.find('.')) == name;
  }
};

}  // namespace opsmith
