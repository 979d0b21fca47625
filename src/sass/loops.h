// Finds a function's loops, and which of them are hot.
#pragma once

#include <vector>

#include "sass/flow_graph.h"

namespace opsmith::sass {

struct LoopNode {
  int header = 0;
  int parent = kNone;
  std::vector<int> latches;  ///< Blocks that branch back to the header.
  std::vector<int> blocks;   ///< Its own blocks, in reverse postorder.
  int size = 0;              ///< Instructions, nested loops included.

  /// Such a loop polls a barrier or is on a library's slow path. Its instructions count as its parent's.
  bool incidental = false;
  int depth = 0;
  bool innermost = false;
  bool hot = false;
};

struct LoopForest {
  std::vector<LoopNode> loops;  ///< Inner loops come before their parents.
  std::vector<int> loop_of;     ///< For each block, the innermost loop around it, or kNone.
  std::vector<int> owner_of;    ///< Like loop_of, but it skips incidental loops.
  std::vector<bool> guarded;    ///< For each block: some iteration of its loop may skip it.
  std::vector<bool> slow_path;  ///< For each instruction: it reduces a huge argument of sin, cos or tan.

  int depth_of(int block) const { return owner_of[block] == kNone ? 0 : loops[owner_of[block]].depth; }
  bool in_inner_loop(int block) const { return owner_of[block] != kNone && loops[owner_of[block]].innermost; }
};

LoopForest find_loops(const Function& function, const FlowGraph& graph);

}  // namespace opsmith::sass
