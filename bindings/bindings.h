#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "opsmith/view.h"

namespace nb = nanobind;

namespace opsmith::python {

using namespace nb::literals;

nb::tuple to_tuple(const Dims& dims);
/// From an int or a sequence of ints. Throws WrongType, naming `what`, for anything else.
Dims to_dims(nb::handle object, const char* what);
/// From a name, or from PyTorch's, NumPy's or JAX's dtype.
DType to_dtype(nb::handle object, const char* what);
/// From "cpu", "cuda:1", "cuda" for the current GPU, or an object that prints as one of those.
Device to_device(nb::handle object);
/// The layout of a tensor that starts `offset` elements into aligned memory.
Layout to_layout(nb::handle shape, nb::handle strides, int64_t offset, nb::handle dtype, nb::handle device);
const char* python_type(nb::handle object);
/// A reference to the object that may be dropped on any thread.
std::shared_ptr<void> to_shared(nb::handle object);

inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }
inline nb::str to_str(const Text& text) { return nb::str(text.c_str(), text.size()); }

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

/// `function()`, without the interpreter's look-ups and checks. Every call asks PyTorch several such
/// questions.
inline nb::object call_quickly(nb::handle function) {
  PyObject* callable = function.ptr();
  const bool direct = PyCFunction_CheckExact(callable) && PyCFunction_GET_FLAGS(callable) == METH_NOARGS;
  return checked(direct ? PyCFunction_GET_FUNCTION(callable)(PyCFunction_GET_SELF(callable), nullptr)
                        : PyObject_CallNoArgs(callable));
}

inline bool is_true(const nb::object& object) { return object.ptr() == Py_True; }

}  // namespace opsmith::python
