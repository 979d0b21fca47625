// Lets two consumer warpgroups take turns to issue their WGMMAs, so that one's long work on its results runs
// under the other's products. Handing over has a cost, so it slows a mainloop that only scales its sums.
#pragma once

#include <cutlass/arch/barrier.h>

#include "opsmith/device/pipeline.cuh"

namespace opsmith::device {

/// Both warpgroups must take the same number of turns. It uses the first two named barriers.
class TensorCoreTurns {
 public:
  /// Unless `is_used`, it does nothing. Warpgroup 0 has the first turn.
  __device__ TensorCoreTurns(int warp, bool is_used) : own_(warp / 4), is_used_(is_used) {
    if (own_ == 1) pass();
  }

  /// The loop never repeats. It keeps ptxas from moving the work before it into the turn.
  __device__ void await() const {
    if (!is_used_) return;
    asm volatile("{.reg .pred p; setp.gt.s32 p, %0, %2; again: bar.sync %0, %1; @p bra.uni again;}" ::"r"(
                     kFirst + own_),
                 "n"(kConsumerThreads), "n"(kFirst + 1)
                 : "memory");
  }
  /// Call it once the turn's WGMMAs are issued, and before waiting for them.
  __device__ void pass() const {
    if (is_used_) cutlass::arch::NamedBarrier::arrive(kConsumerThreads, 1 - own_);
  }

 private:
  static constexpr int kFirst = static_cast<int>(cutlass::arch::ReservedNamedBarriers::FirstUserBarrier);

  int own_;
  bool is_used_;
};

}  // namespace opsmith::device
