// The speeds that good kernels reach on an H100, from which every family estimates its times. On another GPU
// only the order of the estimates matters, and that carries over.
#pragma once

#include "opsmith/dtype.h"

namespace opsmith::h100 {

inline constexpr double kLaunchSeconds = 2e-6;
inline constexpr double kOverlappedLaunchSeconds = 1e-6;  ///< with PDL
inline constexpr double kTripSeconds = 0.5e-6;            ///< to memory and back
inline constexpr double kCachedBytesPerClock = 40;        ///< from L2 to one SM
inline constexpr double kClockHertz = 1.75e9;
inline constexpr double kBytesPerSecond = 2.8e12;
inline constexpr double kL2BytesPerSecond = 6e12;        ///< loaded by cp.async
inline constexpr double kGatheredBytesPerSecond = 8e12;  ///< loaded from L2, with some hits in L1
inline constexpr double kTmaBytesPerSecond = 8.5e12;     ///< loaded from L2 by TMA
inline constexpr double kSharedBytesPerSecond = 20e12;

/// The FLOP/s of a large matrix product.
inline double peak_flops(DType dtype, Precision precision) {
  if (is_half(dtype)) return 740e12;
  if (size_of(dtype) == 1) return 1330e12;
  return dtype == DType::float32 && precision != Precision::highest ? 330e12 : 50e12;
}

/// The clocks in which each of an H100's SMs does its share of so many FLOP, at this rate for them all.
inline double clocks_for(double flops, double flops_per_second) {
  return flops / flops_per_second * kClockHertz;
}

}  // namespace opsmith::h100
