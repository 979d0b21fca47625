#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "opsmith/error.h"
#include "opsmith/view.h"

namespace opsmith {

/// Looks up a driver function through the runtime, so that nothing links the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  OPSMITH_CUDA(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableLegacyStream));
  expect<Error>(function != nullptr, "the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

/// Returns a handle that `create(&handle)` makes once for each GPU, and that is never destroyed. Each lambda
/// has its own handles.
template <class Handle, class Create>
Handle once_per_gpu(Device device, const Create& create) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, Handle>;
  const std::lock_guard lock(mutex);
  Handle& handle = handles[device.index];
  if (!handle) create(&handle);
  return handle;
}

}  // namespace opsmith
