// What the kernels in which a group of lanes walks along a sparse row have in common.
#pragma once

#include "opsmith/device/launch.h"
#include "passes.h"

namespace opsmith::sparse {

inline constexpr unsigned kWarp = 0xffffffff;

/// Adjacent elements that one instruction moves.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

/// Reads a dense operand, whose rows are worth keeping in L1.
template <class P>
__device__ P load_kept(const char* address) {
  using Bits = std::conditional_t<
      sizeof(P) == 16, uint4,
      std::conditional_t<sizeof(P) == 8, uint2, std::conditional_t<sizeof(P) == 4, uint32_t, uint16_t>>>;
  const Bits bits = __ldg(reinterpret_cast<const Bits*>(address));
  P pack;
  memcpy(&pack, &bits, sizeof pack);
  return pack;
}

/// Reads something that is used once, without taking L1 from the dense rows.
template <class T>
__device__ T load_once(const T* address) {
  T value;
  if constexpr (sizeof(T) == 4) {
    uint32_t bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.b32 %0, [%1];" : "=r"(bits) : "l"(address));
    memcpy(&value, &bits, sizeof value);
  } else {
    value = __ldcs(address);
  }
  return value;
}

/// A lane's places in its task's range. The sharers take turns, `chunk` entries at a time.
struct Walk {
  uint32_t at;
  uint32_t step;
  uint32_t begin;
  uint32_t length;

  __device__ Walk(const Task& task, int group, int lane, int chunk)
      : step(task.sharers * chunk), begin(task.begin), length(lane < chunk ? task.end - task.begin : 0) {
    constexpr int kWorthAligning = 128;  // aligned chunks touch half the sectors, but there may be one more
    const bool aligned = task.end - task.begin >= kWorthAligning * task.sharers;
    at = (aligned ? begin & -chunk : begin) + (group & (task.sharers - 1)) * chunk + lane;
  }
  __device__ bool inside() const { return at - begin < length; }
};

}  // namespace opsmith::sparse
