// Follows values between memory and float64 instructions, to tell float64 data from promoted fp32.
#pragma once

#include <vector>

#include "sass/flow_graph.h"

namespace opsmith::sass {

struct Float64Use {
  /// An operand was loaded as float64, or the result is on its way to being stored as float64.
  bool on_float64_data = false;
  /// An operand is narrower floating-point data that was loaded and then widened.
  bool on_widened_data = false;
};

/// Returns whether the instruction computes in float64, or converts between it and another float.
bool uses_float64(const Instruction& instruction);

/// Returns an entry for each instruction. Both flags are false unless it uses float64.
std::vector<Float64Use> trace_float64(const std::vector<Instruction>& code, const FlowGraph& graph);

}  // namespace opsmith::sass
