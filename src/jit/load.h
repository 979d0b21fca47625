#pragma once

#include <vector>

#include "jit/files.h"
#include "opsmith/operator.h"

namespace opsmith::jit {

/// Opens a library for good and registers it, in place of whatever was loaded from `source` before.
/// Returns the operators that it defines or adds kernels to, sorted by name.
///
/// The file's name must change with its content, as in the BuildCache: the dynamic linker goes by name, and
/// the name is also the digest to which tuning results are tied, unless `digest` gives another.
std::vector<const Operator*> load_library(const Path& binary, const std::string& source,
                                          const std::string& digest = {});

}  // namespace opsmith::jit
