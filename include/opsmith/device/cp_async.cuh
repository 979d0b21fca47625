// Asynchronous copies of 16 bytes from global to shared memory, for Ampere and later.
#pragma once

#include <cute/arch/copy_sm80.hpp>

namespace opsmith::device {

/// Starts a copy, and has L2 fetch the rest of its 128-byte line.
__device__ inline void cp_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
               "l"(from));
}

/// Copies only the first `bytes`, and fills the rest with zeros. `from` must be valid even if `bytes` is 0.
template <bool kPrefetchLine = true>
__device__ void cp_async_zfill(void* to, const void* from, int bytes) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(to);
  if constexpr (kPrefetchLine) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
  }
}

}  // namespace opsmith::device
