#pragma once

#include "opsmith/device/std.h"

namespace opsmith {

/// The activation of a float or double, as PyTorch defines it.
template <class T>
OPSMITH_HOST_DEVICE T activate(Activation activation, T x) {
  switch (activation) {
    case Activation::relu:
      return x < T(0) ? T(0) : x;  // NaN passes through
    case Activation::gelu:
      return T(0.5) * x * (T(1) + std::erf(x * T(0.70710678118654752440)));
    case Activation::gelu_tanh:
      return T(0.5) * x * (T(1) + std::tanh(T(0.79788456080286535588) * (x + T(0.044715) * x * x * x)));
    case Activation::silu:
      return x / (T(1) + std::exp(-x));
    case Activation::sigmoid:
      return T(1) / (T(1) + std::exp(-x));
    case Activation::none:
      break;
  }
  return x;
}

}  // namespace opsmith
