#include <cuda_runtime_api.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "core/messages.h"
#include "core/words.h"
#include "opsmith/context.h"

namespace opsmith::python {
namespace {

Device current_gpu() {
  int index = 0;
  if (gpu_count() > 1 &&
      !nb::try_cast(nb::module_::import_("opsmith._runtime.frameworks").attr("torch_device_index")(), index))
    OPSMITH_CUDA(cudaGetDevice(&index));
  return Device::cuda(index);
}

}  // namespace

const char* python_type(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

std::shared_ptr<void> to_shared(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire locked;
            Py_DECREF(held);
          }};
}

nb::tuple to_tuple(const Dims& dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  for (int i = 0; i < dims.size(); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(dims[i]));
  return tuple;
}

Dims to_dims(nb::handle object, const char* what) {
  const auto integer = [&](nb::handle item) {
    int64_t value = 0;
    if (!PyIndex_Check(item.ptr()) || !nb::try_cast(item, value)) {
      throw WrongType(what, " is ", nb::repr(object).c_str(),
                      ", but must be an integer or a sequence of them");
    }
    return value;
  };
  if (!nb::isinstance<nb::tuple>(object) && !nb::isinstance<nb::list>(object)) return {integer(object)};
  Dims dims;
  for (const nb::handle item : object) dims.push_back(integer(item));
  return dims;
}

DType to_dtype(nb::handle object, const char* what) {
  static const nb::handle dtype_name =
      nb::object(nb::module_::import_("opsmith._runtime.frameworks").attr("dtype_name")).release();
  return prefix_errors([&] { return dtype_named(nb::str(dtype_name(object)).c_str()); }, what, ": ");
}

Device to_device(nb::handle object) {
  const std::string name = nb::str(object).c_str();
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return current_gpu();
  const int index = name.starts_with("cuda:") ? parse_number<int>(name.substr(5)).value_or(-1) : -1;
  expect(index >= 0, "device is '", name, "', but must be 'cpu', 'cuda' or 'cuda:N'");
  return Device::cuda(index);
}

Layout to_layout(nb::handle shape, nb::handle strides, int64_t offset, nb::handle dtype, nb::handle device) {
  Layout layout(to_dtype(dtype, "dtype"), to_device(device), to_dims(shape, "shape"),
                to_dims(strides, "strides"));
  const int bits = static_cast<int>(offset % kMaxAlignment) * size_of(layout.dtype) | kMaxAlignment;
  layout.alignment = bits & -bits;
  return layout;
}

}  // namespace opsmith::python
