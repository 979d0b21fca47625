// The parts of the standard library that device code uses. NVRTC has none, so there they come from CUDA's.
#pragma once

#include "opsmith/device/types.h"

#ifdef __CUDACC_RTC__
#include <cuda/std/type_traits>
namespace std {
using cuda::std::conditional_t, cuda::std::extent_v, cuda::std::is_floating_point_v, cuda::std::is_integral_v;
using cuda::std::is_same_v, ::erf, ::exp, ::tanh;
}  // namespace std
#else
#include <cmath>
#include <type_traits>
#endif
