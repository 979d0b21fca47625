#pragma once

#include "opsmith/device/activation.h"
#include "opsmith/problem.h"

namespace opsmith {

/// The optional `activation` argument.
inline Parameter activation() { return choice("activation", "relu gelu gelu_tanh silu sigmoid").optional(); }

inline Activation activation_of(const Arguments& arguments, const char* name = "activation") {
  return arguments.has(name) ? static_cast<Activation>(arguments.choice(name) + 1) : Activation::none;
}

inline const char* name_of(Activation activation) {
  constexpr const char* kNames[] = {"none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid"};
  return kNames[static_cast<int>(activation)];
}

}  // namespace opsmith
