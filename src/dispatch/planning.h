#pragma once

#include "opsmith/problem.h"

namespace opsmith {

/// Whether this thread is building a plan, so that what it asks the dispatcher for is a child.
bool is_planning();
/// Whether any tensor that a completed problem writes has an element.
bool has_work(const Problem& problem);
/// Whether a call's tensors have addresses, rather than layouts alone.
bool has_memory(const Call& call);

}  // namespace opsmith
