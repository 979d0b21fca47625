// Recognises the registers that a function saves for its caller, as the calling convention demands.
#pragma once

#include "sass/frame.h"

namespace opsmith::sass {

/// Removes those stores, and the loads that restore them, from the frame's accesses.
void drop_callee_saves(const std::vector<Instruction>& code, const FlowGraph& graph, Frame& frame);

}  // namespace opsmith::sass
