// Finds the headers that a source for NVRTC depends on, since NVRTC doesn't report the files that it reads.
#pragma once

#include <map>
#include <vector>

#include "jit/files.h"

namespace opsmith::jit {

/// NVRTC searches the program's own folder for headers. This folder doesn't exist, so it has none.
inline constexpr const char* kProgramName = "/opsmith-generated/kernel.cu";

/// The include folders of Opsmith, CUTLASS, CUDA and libcu++. A folder that isn't installed is left out.
const std::vector<Path>& installed_includes();

struct Includes {
  /// Maps each path at which the compiler might look for a header to that path's `state_of`.
  std::map<std::string, std::string> files;
  /// This is false if a macro names a header, since `files` may then lack that header.
  bool complete = true;

  bool operator==(const Includes&) const = default;
};

/// Follows every `#include` and `__has_include`, whichever `#if` it is under. `options` are NVRTC's.
Includes scan_includes(std::string_view source, const std::vector<std::string>& options);

}  // namespace opsmith::jit
