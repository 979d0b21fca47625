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

/// `method(object)`, given what the object's type has under the method's name.
inline nb::object call_quickly(nb::handle method, nb::handle object) {
  if (Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) {
    const PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
    if (definition.ml_flags == METH_NOARGS) return checked(definition.ml_meth(object.ptr(), nullptr));
  }
  return checked(PyObject_CallOneArg(method.ptr(), object.ptr()));
}

/// Likewise for a property.
inline nb::object read_quickly(nb::handle property, nb::handle object) {
  return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), object.ptr(), object.type().ptr()));
}

inline bool is_true(const nb::object& object) { return object.ptr() == Py_True; }

}  // namespace opsmith::python
