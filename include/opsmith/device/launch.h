#pragma once

#include <cuda_runtime_api.h>

#include "opsmith/context.h"

namespace opsmith::device {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

/// Lets a kernel use all the shared memory that the current device has for a block. Call it while planning.
void allow_full_shared_memory(const Context& context, const void* kernel);

void launch_untyped(const Context& context, const Grid& grid, const void* kernel, const void** arguments);

/// Launches a kernel that calls `pdl_wait` before it writes global memory, or reads any that
/// earlier kernels may still be writing; a prepared format is safe. On Hopper it then starts while the kernel
/// before it is finishing, which hides about 2 µs of launch and set-up.
template <class... Parameters>
void launch(const Context& context, const Grid& grid, void (*kernel)(Parameters...),
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_untyped(context, grid, reinterpret_cast<const void*>(kernel), pointers);
}

#ifdef __CUDACC__
/// Waits until earlier kernels' writes are visible, then lets the next kernel begin its own set-up.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// May come before `pdl_wait`: every write passes through L2, so what it brings is never stale.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
#endif

}  // namespace opsmith::device
