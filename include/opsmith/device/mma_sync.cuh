#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "opsmith/element.h"

namespace opsmith::device {

/// sums += a·b for one warp, where a is 16×16 and b is 16×8. With g = lane/4 and t = lane%4, a holds the
/// pairs at (g, 2t), (g+8, 2t), (g, 2t+8), (g+8, 2t+8); b those at (2t, g), (2t+8, g); sums are (g, 2t), (g,
/// 2t+1), (g+8, 2t), (g+8, 2t+1).
template <class T>
__device__ void mma_sync(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b0, b1, sums[0], sums[1], sums[2],
            sums[3]);
}

}  // namespace opsmith::device
