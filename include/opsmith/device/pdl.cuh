// Programmatic dependent launch (PDL), which lets a kernel start while the previous one is finishing.
#pragma once

namespace opsmith::device {

/// Waits until earlier kernels' writes are visible, then lets the next kernel start its prologue.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// This is safe before `pdl_wait`: every write passes through L2, so a prefetched line is never stale.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace opsmith::device
