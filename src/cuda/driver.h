#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "opsmith/error.h"

namespace opsmith {

/// Looks up a driver function through the runtime, so that nothing links the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  OPSMITH_CUDA(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableLegacyStream));
  expect<Error>(function != nullptr, "the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace opsmith
