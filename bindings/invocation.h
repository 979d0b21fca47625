#pragma once

#include <string_view>

#include "arguments.h"
#include "operands.h"
#include "opsmith/dispatcher.h"

namespace opsmith::python {

/// A Python call of an operator, converted by the operator's declaration.
class Invocation {
 public:
  Invocation(BoundArguments arguments, Gradients gradients);
  Invocation(const Operator& op, const nb::args& args, const nb::kwargs& kwargs)
      : Invocation({Signature::of(op), args, kwargs}, Gradients::refuse) {}

  const Call& call() const { return call_; }
  const Context& context() const { return operands_.context(); }
  std::string_view selector() const { return selector_; }
  /// The thread's modes, with what the arrays' framework asks for.
  Modes wanted_modes() const;
  /// The completed problem.
  Problem problem() const;

  std::shared_ptr<const Decision> decide() const;
  /// Queues the work and returns the outputs. `empty`, unless it is null, allocates outputs and workspace in
  /// place of the framework.
  nb::object run(nb::handle empty);

 private:
  void convert_tensors(bool written, Gradients gradients);
  void follow_framework_precision();

  BoundArguments arguments_;
  Call call_;
  Operands operands_;
  std::string_view selector_;
};

/// Whether an argument for a `saved_for_backward` output only says if it is wanted.
inline bool is_request(const Parameter& parameter, nb::handle argument) {
  return parameter.is_saved && PyBool_Check(argument.ptr());
}

}  // namespace opsmith::python
