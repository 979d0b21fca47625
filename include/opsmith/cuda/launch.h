#pragma once

#include <cuda_runtime_api.h>

#include "opsmith/kernel.h"

#ifdef __CUDACC__
#include "opsmith/device/pdl.cuh"
#endif

namespace opsmith::device {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

/// Raises a kernel's limit on dynamic shared memory to all that a block may have. Call it while planning.
void allow_full_shared_memory(const Context& context, const void* kernel);
void allow_full_shared_memory(const Context& context, CompiledKernel kernel);
template <class... Parameters>
void allow_full_shared_memory(const Context& context, void (*kernel)(Parameters...)) {
  allow_full_shared_memory(context, reinterpret_cast<const void*>(kernel));
}

void launch_untyped(const Context& context, const Grid& grid, const void* kernel, const void** arguments);
void launch_untyped(const Context& context, const Grid& grid, CompiledKernel kernel, const void** arguments);

/// Launches a kernel with PDL on Hopper, which hides about 2 µs of launch and set-up. The kernel must call
/// `pdl_wait` before it writes global memory, or reads any that earlier kernels may be writing. A prepared
/// format is safe to read earlier.
template <class... Parameters>
void launch(const Context& context, const Grid& grid, void (*kernel)(Parameters...),
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_untyped(context, grid, reinterpret_cast<const void*>(kernel), pointers);
}

/// Launches a kernel from `Planner::compile`, with PDL only if it has a `pdl_wait`. Arguments are copied
/// without conversion, so each must have exactly the type of its parameter.
template <class... Parameters>
void launch(const Context& context, const Grid& grid, CompiledKernel kernel, Parameters... arguments) {
  const void* pointers[] = {&arguments..., nullptr};
  launch_untyped(context, grid, kernel, pointers);
}

}  // namespace opsmith::device
