// A model makes the same few calls over and over, with nothing new but the addresses. Converting such a call
// and finding its plan would cost as much as launching its kernel, so recent ones are kept ready to run.
#pragma once

#include "bindings.h"
#include "opsmith/operator.h"

namespace opsmith::python {

/// Runs a call that has every parameter in order, and whose tensors have no gradient to lose. Returns null,
/// having done nothing, unless it is made of plain PyTorch inputs, prepared arguments, numbers and strings.
nb::object run_repeatably(const Operator& op, const nb::args& args);

}  // namespace opsmith::python
