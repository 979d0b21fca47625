// The kernel cache holds the winners that `opsmith tune --extended` compiled, as libraries under
// OPSMITH_CACHE. Any process loads one, with no compiler, when it meets a problem that the kernel won.
#pragma once

#include "dispatch/selector.h"
#include "tune/entry.h"

namespace opsmith::tune {

/// What an entry records of a kernel, to tell later whether it is still the one that raced.
std::string version_of(const Kernel& kernel);

/// Caches a loaded kernel of `op`. Throws if the cache can't be written.
void cache_kernel(const Operator& op, const Kernel& kernel);

/// Loads the entry's best kernel among those selected, if it is in the cache.
void load_cached_winner(const Operator& op, const Entry& entry, const Selector& selector);

}  // namespace opsmith::tune
