// Fast activations, of a dozen instructions or fewer. They are within about 2e-7·|x| of the exact ones.
#pragma once

#include "opsmith/device/activation.h"

namespace opsmith::device {

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// 1 / (1 + 2^x)
__device__ inline float falling_sigmoid(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(1 + fast_exp2(x)));
  return y;
}

/// The standard normal CDF. The polynomial is a minimax fit to the log2 of its tail. It decreases
/// monotonically, so its input needs no clamp.
__device__ inline float normal_cdf(float x) {
  constexpr float kFit[] = {-2.80633162e-6f, 3.90791283e-5f, -1.8496663e-4f,
                            -1.39389987e-4f, 7.06603192e-3f, -5.24975993e-2f,
                            -0.459207833f,   -1.15110528f,   -1};
  float exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = fmaf(exponent, fabsf(x), kFit[i]);
  const float tail = fast_exp2(exponent);
  return x < 0 ? tail : 1 - tail;
}

template <Activation kActivation>
__device__ float fast_activate(float x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kTanhScale = -2 * 0.797884561f * kLog2E;
  if constexpr (kActivation == Activation::relu) return x < 0 ? 0 : x;
  if constexpr (kActivation == Activation::gelu) return x * normal_cdf(x);
  if constexpr (kActivation == Activation::gelu_tanh) {
    return x * falling_sigmoid(x * fmaf(x * x, kTanhScale * 0.044715f, kTanhScale));
  }
  if constexpr (kActivation == Activation::silu) return x * falling_sigmoid(x * -kLog2E);
  if constexpr (kActivation == Activation::sigmoid) return falling_sigmoid(x * -kLog2E);
}

/// PyTorch's GELUs reach exactly zero below -5.5 in float32 and -7.2 in float64, but ours stay nonzero. That
/// matters when a gate multiplies an infinity, so this makes ours underflow below -6.5.
__device__ inline float cut_off_gelu(float x) { return x < -6.5f ? x - 100 : x; }

/// Activates `kCount` values, with one branch for them all.
template <int kCount>
__device__ void activate_registers(Activation activation, float* values) {
  const auto apply = [&]<Activation kActivation>() {
    if (activation != kActivation) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fast_activate<kActivation>(values[i]);
  };
  apply.template operator()<Activation::relu>();
  apply.template operator()<Activation::gelu>();
  apply.template operator()<Activation::gelu_tanh>();
  apply.template operator()<Activation::silu>();
  apply.template operator()<Activation::sigmoid>();
}

}  // namespace opsmith::device
