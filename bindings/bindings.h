#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "opsmith/view.h"

namespace nb = nanobind;

namespace opsmith::python {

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

}  // namespace opsmith::python
