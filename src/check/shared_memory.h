#pragma once

#include "opsmith/context.h"

namespace opsmith::check {

/// Queues a kernel that leaves `byte` in all the shared memory of every SM, for the next kernel to find.
void fill_shared_memory(const Context& context, uint8_t byte);

}  // namespace opsmith::check
