// The one symbol that a loadable library exports. `opsmith.load` adds this header to every file it builds.
#pragma once

#include "opsmith/library.h"

// The version is in the name so that the loader can read it without running any of the library's code.
static_assert(opsmith::kAbiVersion == 2, "rename the entry point to match");

extern "C" __attribute__((visibility("default"), weak)) const opsmith::Library* opsmith_library_v2() {
  return &opsmith::this_library();
}
