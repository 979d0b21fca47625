#pragma once

#include <string_view>

#include "operands.h"
#include "opsmith/dispatcher.h"

namespace opsmith::python {

/// An input named `A_values` is a part of the prepared argument `A`, and comes from that object's attribute
/// `values`. Returns the index of `A`, or -1 if the parameter is no part.
int owner_of_part(const Operator& op, int index);

/// A Python call of an operator, converted by the operator's declaration.
class Invocation {
 public:
  /// Outputs and `kernel` come by keyword. None stands for a parameter's default.
  Invocation(const Operator& op, const nb::args& args, const nb::kwargs& kwargs,
             Gradients gradients = Gradients::refuse);
  /// Every parameter in order, and then `kernel`.
  Invocation(const Operator& op, const nb::args& args, Gradients gradients = Gradients::refuse);

  const Call& call() const { return call_; }
  const Context& context() const { return operands_.context(); }
  std::string_view selector() const { return selector_; }
  /// The thread's modes, with what the arrays' framework asks for.
  Modes wanted_modes() const;

  std::shared_ptr<const Decision> decide() const;
  /// Queues the work and returns the output, or a tuple of several. `empty`, unless it is null, allocates
  /// outputs and workspace in place of the framework.
  nb::object run(nb::handle empty = {});

 private:
  void convert(Gradients gradients);
  void unpack_prepared();
  void convert_tensors(Parameter::Kind kind, Gradients gradients);
  void follow_framework_precision();

  Call call_;
  Operands operands_;
  nb::handle arguments_[kMaxParameters + 1];
  std::vector<nb::object> unpacked_;  ///< objects such as sparse matrices, and the parts taken from them
  std::string_view selector_;
};

}  // namespace opsmith::python
