// Every call asks PyTorch several small questions. These skip the interpreter's look-ups and checks.
#pragma once

#include "bindings.h"

namespace opsmith::python {

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

/// `function()`
inline nb::object call_quickly(nb::handle function) {
  PyObject* callable = function.ptr();
  const bool direct = PyCFunction_CheckExact(callable) && PyCFunction_GET_FLAGS(callable) == METH_NOARGS;
  return checked(direct ? PyCFunction_GET_FUNCTION(callable)(PyCFunction_GET_SELF(callable), nullptr)
                        : PyObject_CallNoArgs(callable));
}

inline bool is_true(const nb::object& object) { return object.ptr() == Py_True; }

}  // namespace opsmith::python
