// The kernels that `opsmith tune --extended` compiled and that won a race. Each is kept as a library under
// OPSMITH_CACHE, which any process loads, with no compiler, when it meets a problem that the kernel won.
#pragma once

#include "dispatch/selector.h"
#include "tune/entry.h"

namespace opsmith::tune {

/// What an entry records of a kernel, to tell later whether it is still the one that raced.
std::string version_of(const Kernel& kernel);

/// Keeps a loaded kernel of `op`. Throws if the cache can't be written.
void keep(const Operator& op, const Kernel& kernel);

/// Loads the entry's best kernel among those selected, if that is a kept one. A kernel that lost isn't
/// loaded.
void load_kept_winner(const Operator& op, const Entry& entry, const Selector& selector);

}  // namespace opsmith::tune
