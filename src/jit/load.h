#pragma once

#include <vector>

#include "jit/files.h"
#include "opsmith/operator.h"

namespace opsmith::jit {

/// Opens a library, which is never closed, and registers it in place of the last one from `source`.
/// Returns the operators that it defines or adds kernels to, sorted by name.
///
/// The file's name must change with its content, as in the BuildCache, because the dynamic linker identifies
/// a library by name. The name also ties tuning results to the code, unless `digest` is given.
std::vector<const Operator*> load_library(const Path& binary, const std::string& source,
                                          const std::string& digest = {});

}  // namespace opsmith::jit
