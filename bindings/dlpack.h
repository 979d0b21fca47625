#pragma once

#include <dlpack/dlpack.h>

#include "bindings.h"
#include "opsmith/tensor.h"

namespace opsmith::python {

/// Each of these throws WrongType with a message that continues the argument's name.
Device device_of(DLDevice device);
TensorView view_of(const DLTensor& tensor);

struct Imported {
  TensorView view;
  nb::object capsule;  ///< keeps the memory alive
  bool read_only = false;
  bool copied = false;  ///< the producer couldn't share the array's own memory
};
/// Where a producer's array lives, by `__dlpack_device__`.
Device producer_device(nb::handle array);
/// Views an array through `__dlpack__`. `stream` is that method's argument.
Imported import_array(nb::handle array, nb::handle stream);
/// The `stream` argument by which a consumer asks that `stream` wait for the producer.
nb::object stream_argument(Device device, Stream stream);

DLDevice dlpack_device(Device device);
/// A capsule that shares the tensor's memory. `copied` says that the tensor was made for this export.
nb::object export_tensor(const Tensor& tensor, bool versioned, bool copied);

}  // namespace opsmith::python
