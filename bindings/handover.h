// Some calls need more than the engine gives: a gradient, a tensor subclass, autocast, a mode or a tracer.
// Those are handed over to opsmith/_torch/handover.py, which takes them through PyTorch's dispatcher.
#pragma once

#include "framework.h"
#include "opsmith/error.h"

namespace opsmith::python {

/// Whether the call may be one of those: `unknown` until PyTorch is imported, which costs next to nothing.
enum class NeedsTorch : uint8_t { unknown, no, maybe };
NeedsTorch needs_torch(const nb::args& args, nb::handle kwargs);
/// The call's result, or null if PyTorch has no part in it after all.
nb::object hand_over(nb::handle op, const nb::args& args, nb::handle kwargs);

/// `run(gradients)`, unless the call is handed over. `kwargs` is null if `args` has every parameter in order.
template <class Op, class Run>
nb::object run_or_hand_over(const Op& op, const nb::args& args, nb::handle kwargs, const Run& run) {
  const NeedsTorch needs = needs_torch(args, kwargs);
  if (needs == NeedsTorch::maybe) {
    if (nb::object result = hand_over(nb::find(op), args, kwargs)) return result;
  }
  try {
    return run(needs == NeedsTorch::no ? Gradients::ruled_out : Gradients::refuse);
  } catch (const WrongType&) {
    // A meta tensor, or one inside vmap, looks plain until its memory is asked for.
    if (nb::object result = hand_over(nb::find(op), args, kwargs)) return result;
    throw;
  } catch (const InvalidArgument&) {
    // The values of a sparse matrix aren't among the arguments, so their gradient shows only now.
    if (nb::object result = hand_over(nb::find(op), args, kwargs)) return result;
    throw;
  }
}

}  // namespace opsmith::python
