#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "opsmith/device/element.h"

namespace opsmith::device {

/// Computes acc += a·b in one warp, for a 16×16 a and a 16×8 b. With g = lane/4 and t = lane%4, a holds the
/// pairs at (g, 2t), (g+8, 2t), (g, 2t+8) and (g+8, 2t+8), and b those at (2t, g) and (2t+8, g). acc holds
/// (g, 2t), (g, 2t+1), (g+8, 2t) and (g+8, 2t+1).
template <class T>
__device__ void mma_sync(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(acc[0], acc[1], acc[2], acc[3], a[0], a[1], a[2], a[3], b0, b1, acc[0], acc[1], acc[2], acc[3]);
}

/// The same for a 16×8 a and an 8×8 b in TF32. a holds (g, t), (g+8, t), (g, t+4) and (g+8, t+4), and b holds
/// (t, g) and (t+4, g).
template <>
__device__ inline void mma_sync<float>(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(acc[0], acc[1], acc[2], acc[3], a[0], a[1], a[2], a[3], b0, b1,
                                           acc[0], acc[1], acc[2], acc[3]);
}

/// The 2:4 sparse MMA: a holds the nonzeros of a 16×32 matrix, and b the pairs at (2t + 8i, g). `metadata`
/// has a 2-bit index for each nonzero in 16 columns, with row g in its low half and row g+8 in its high half.
/// Lanes with t = 2·kSelector supply the first 16 columns, and their neighbours the rest.
template <class T, int kSelector>
__device__ void mma_sp_sync(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                            uint32_t metadata) {
#define OPSMITH_MMA_SP(type)                                                                              \
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),  \
                 "r"(metadata), "n"(kSelector))
  if constexpr (std::is_same_v<T, __half>) {
    OPSMITH_MMA_SP("f16");
  } else {
    OPSMITH_MMA_SP("bf16");
  }
#undef OPSMITH_MMA_SP
}

/// Rounds two floats to a pair of T.
template <class T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

}  // namespace opsmith::device
