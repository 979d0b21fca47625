// What the kernels in which a group of lanes walks along a sparse row have in common.
#pragma once

#include <bit>

#include "opsmith/device/launch.h"
#include "passes.h"

namespace opsmith::sparse {

inline constexpr unsigned kWarp = 0xffffffff;

/// Adjacent elements that one instruction moves.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

/// Reads the pack at `base` in a dense row, which is worth keeping in L1. For a negative row it reads
/// nothing, and the pack is arbitrary. In PTX it is three instructions, where the compiler makes nine.
template <class P>
__device__ P load_row(const char* base, int32_t row, int32_t row_bytes) {
#define OPSMITH_IF_ROW(load)                                                                            \
  "{ .reg .pred p; .reg .b64 a; setp.ge.s32 p, %4, 0; mad.wide.s32 a, %4, %5, %6; @p ld.global.nc" load \
  ", [a]; }"
#define OPSMITH_LOAD_ROW(load)                                              \
  asm volatile(OPSMITH_IF_ROW(load)                                         \
               : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3]) \
               : "r"(row), "r"(row_bytes), "l"(base))
  uint32_t bits[4];
  if constexpr (sizeof(P) == 16) OPSMITH_LOAD_ROW(".v4.b32 {%0, %1, %2, %3}");
  if constexpr (sizeof(P) == 8) OPSMITH_LOAD_ROW(".v2.b32 {%0, %1}");
  if constexpr (sizeof(P) == 4) OPSMITH_LOAD_ROW(".b32 %0");
  if constexpr (sizeof(P) == 2) OPSMITH_LOAD_ROW(".u16 %0");
#undef OPSMITH_LOAD_ROW
#undef OPSMITH_IF_ROW
  P pack;
  memcpy(&pack, bits, sizeof pack);
  return pack;
}

/// Divides 31-bit numbers with one multiplication.
struct Divisor {
  uint32_t value;
  uint32_t shift;
  uint32_t factor;

  explicit Divisor(uint32_t value)
      : value(value),
        shift(31 + std::bit_width(value - 1)),
        factor(static_cast<uint32_t>(((uint64_t{1} << shift) + value - 1) / value)) {}
  __device__ uint32_t quotient(uint32_t dividend) const { return uint64_t{dividend} * factor >> shift; }
};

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
