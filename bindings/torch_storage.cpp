#include "torch_storage.h"

#include <dlfcn.h>

#include <algorithm>

namespace opsmith::python {
namespace {

/// The at::Tensor in a tensor's Python object, which follows the object's header.
void** handle_of(nb::handle tensor) { return reinterpret_cast<void**>(tensor.ptr() + 1); }

/// Two functions of PyTorch's stable C interface, which answer far sooner than its Python methods.
struct Getters {
  using Getter = int32_t (*)(void* tensor, int64_t* value);

  /// They stay null if they are missing, or if `sample` isn't laid out as `handle_of` expects.
  explicit Getters(nb::handle sample) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library ||
        reinterpret_cast<uintptr_t>(*handle_of(sample)) != nb::cast<uintptr_t>(sample.attr("_cdata")))
      return;
    storage_bytes = reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_storage_size"));
    storage_offset = reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_storage_offset"));
  }

  Getter storage_bytes = nullptr;
  Getter storage_offset = nullptr;
};

}  // namespace

int64_t bytes_past_storage(nb::handle tensor, const DLTensor& view) {
  int64_t elements = 1;
  for (int i = 0; i < view.ndim; ++i) {
    if (view.shape[i] == 0) return 0;
    elements += (view.shape[i] - 1) * view.strides[i];
  }
  // Guarded by the GIL. A static's own lock could deadlock with it, since the constructor may run Python.
  static const Getters* getters = nullptr;
  if (!getters) getters = new Getters(tensor);
  int64_t bytes = 0;
  int64_t offset = 0;
  if (!getters->storage_bytes || !getters->storage_offset ||
      getters->storage_bytes(handle_of(tensor), &bytes) != 0 ||
      getters->storage_offset(handle_of(tensor), &offset) != 0) {
    bytes = nb::cast<int64_t>(tensor.attr("untyped_storage")().attr("nbytes")());
    offset = nb::cast<int64_t>(tensor.attr("storage_offset")());
  }
  return std::max<int64_t>((offset + elements) * (view.dtype.bits / 8) - bytes, 0);
}

}  // namespace opsmith::python
