#pragma once

namespace opsmith {

class Operator;
class Kernel;

/// Raised whenever a type that crosses between Opsmith and a separately compiled operator changes.
inline constexpr int kAbiVersion = 2;

/// The operators and kernels that one shared library or program defines. Each adds itself when constructed.
struct Library {
  int abi_version = kAbiVersion;
  const Operator* operators = nullptr;
  const Kernel* kernels = nullptr;
};

/// Hidden, so that each binary has its own.
__attribute__((visibility("hidden"))) inline Library& this_library() {
  static Library library;
  return library;
}

}  // namespace opsmith
