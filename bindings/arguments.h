#pragma once

#include <vector>

#include "bindings.h"
#include "opsmith/operator.h"

namespace opsmith::python {

/// An input named `A_values` is a part of the prepared argument `A`, and comes from that object's attribute
/// `values`. Returns the index of `A`, or -1 if the parameter is no part.
int owner_of_part(const Operator& op, int index);

/// How Python passes an operator's arguments. Outputs, parts and `kernel` come only by keyword.
class Signature {
 public:
  /// It lives as long as the process, as the operator does.
  static const Signature& of(const Operator& op);

  const Operator& op;
  std::vector<int> positional;
  std::vector<int> prepared;
  std::vector<nb::handle> names;  ///< interned, and `kernel` last

 private:
  explicit Signature(const Operator& op);
};

/// One call's Python objects, in the order of the parameters and then `kernel`. None counts as left out.
class BoundArguments {
 public:
  /// `kwargs` may be null.
  BoundArguments(const Signature& signature, nb::handle args, nb::handle kwargs);

  const Operator& op() const { return signature_.op; }
  /// Null if the argument was left out.
  nb::handle operator[](int index) const { return values_[index]; }
  nb::handle kernel() const { return values_[op().parameter_count()]; }
  nb::dict by_name() const;

  /// Replaces each object such as a sparse matrix by its prepared argument and its parts.
  void unpack();
  /// Those objects, and all that was taken from them.
  const std::vector<nb::object>& unpacked() const { return unpacked_; }

 private:
  const Signature& signature_;
  nb::handle values_[kMaxParameters + 1];
  std::vector<nb::object> unpacked_;
};

/// None, one object or a tuple, as a function that returns these results gives.
nb::object as_result(const nb::object* results, int count);

}  // namespace opsmith::python
