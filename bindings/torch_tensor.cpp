#include "torch_tensor.h"

#include <dlfcn.h>

#include <algorithm>

namespace opsmith::python {
namespace {

/// The at::Tensor in a tensor's Python object, which follows the object's header.
void** handle_of(nb::handle tensor) { return reinterpret_cast<void**>(tensor.ptr() + 1); }

struct Getters {
  /// They stay null if `sample` isn't laid out as `handle_of` expects.
  explicit Getters(nb::handle sample) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library ||
        reinterpret_cast<uintptr_t>(*handle_of(sample)) != nb::cast<uintptr_t>(sample.attr("_cdata")))
      return;
    const auto find = [&]<class F>(F*& function, const char* name) {
      function = reinterpret_cast<F*>(dlsym(library, name));
    };
    find(storage_bytes, "aoti_torch_get_storage_size");
    find(storage_offset, "aoti_torch_get_storage_offset");
    find(address, "aoti_torch_get_data_ptr");
    find(is_neg, "_ZN2at6native6is_negERKNS_6TensorE");
    find(requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv");
  }

  int32_t (*storage_bytes)(void* tensor, int64_t* value) = nullptr;
  int32_t (*storage_offset)(void* tensor, int64_t* value) = nullptr;
  int32_t (*address)(void* tensor, void** value) = nullptr;
  bool (*is_neg)(void* tensor) = nullptr;
  bool (*requires_grad)(void* implementation) = nullptr;
};

const Getters& getters_for(nb::handle tensor) {
  // Guarded by the GIL. A static's own lock could deadlock with it, since the constructor may run Python.
  static const Getters* getters = nullptr;
  if (!getters) getters = new Getters(tensor);
  return *getters;
}

}  // namespace

bool requires_grad(nb::handle tensor) {
  const auto get = getters_for(tensor).requires_grad;
  return get ? get(*handle_of(tensor)) : nb::cast<bool>(tensor.attr("requires_grad"));
}

bool is_negated(nb::handle tensor) {
  const auto get = getters_for(tensor).is_neg;
  return get ? get(handle_of(tensor)) : nb::cast<bool>(tensor.attr("is_neg")());
}

void* address_of(nb::handle tensor) {
  const auto get = getters_for(tensor).address;
  void* address = nullptr;
  if (get && get(handle_of(tensor), &address) == 0) return address;
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
}

int64_t bytes_past_storage(nb::handle tensor, const DLTensor& view) {
  int64_t elements = 1;
  for (int i = 0; i < view.ndim; ++i) {
    if (view.shape[i] == 0) return 0;
    elements += (view.shape[i] - 1) * view.strides[i];
  }
  const Getters& getters = getters_for(tensor);
  int64_t bytes = 0;
  int64_t offset = 0;
  if (!getters.storage_bytes || !getters.storage_offset ||
      getters.storage_bytes(handle_of(tensor), &bytes) != 0 ||
      getters.storage_offset(handle_of(tensor), &offset) != 0) {
    bytes = nb::cast<int64_t>(tensor.attr("untyped_storage")().attr("nbytes")());
    offset = nb::cast<int64_t>(tensor.attr("storage_offset")());
  }
  return std::max<int64_t>((offset + elements) * (view.dtype.bits / 8) - bytes, 0);
}

}  // namespace opsmith::python
