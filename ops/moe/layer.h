// The sizes of a layer of experts. A slot is one token's choice of one expert.
#pragma once

#include "../common/quantized.h"

namespace opsmith::moe {

inline constexpr int kMostExperts = 4096;
inline constexpr QuantizedNames kGateUp{"gate_up_weight", "gate_up_scales", "gate_up_zeros", "gate_up_block"};
inline constexpr QuantizedNames kDown{"down_weight", "down_scales", "down_zeros", "down_block"};

struct Sizes {
  explicit Sizes(const Problem& problem)
      : tokens(problem["x"].shape[0]),
        hidden(problem["x"].shape[1]),
        inner(problem.has("inner") ? problem.integer("inner") : problem["down_weight"].shape[2]),
        experts(problem["down_weight"].shape[0]),
        top(problem["expert_ids"].shape[1]) {}

  int64_t slots() const { return tokens * top; }
  Dims of_gate_up() const { return {experts, 2 * inner, hidden}; }
  Dims of_down() const { return {experts, hidden, inner}; }

  int64_t tokens, hidden, inner, experts, top;
};

}  // namespace opsmith::moe
