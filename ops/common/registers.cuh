// Ways to stop the compiler from trading a few registers for many instructions.
#pragma once

#include <cstdint>

namespace opsmith {

/// Has a value computed here and kept. The compiler would otherwise derive it again wherever it is used.
template <class T>
__device__ T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

/// The shuffle tells the compiler that all lanes agree, which spares it from guarding against divergence.
__device__ inline int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }

/// The block's dynamic shared memory. Its address is otherwise read from a slow register at each access.
__device__ inline char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(memory));
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0U, address, 0)));
}

}  // namespace opsmith
