#pragma once

#include "opsmith/context.h"

namespace opsmith::check {

/// Holds back the work that the context's stream gets next, for longer than the host takes to launch it.
/// Whatever is meanwhile given to another stream runs first.
void delay_stream(const Context& context);

}  // namespace opsmith::check
