// The control-flow graph holds a function's basic blocks and the branches between them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "sass/listing.h"

namespace opsmith::sass {

inline constexpr int kNone = -1;

struct Block {
  int begin = 0;  ///< The block holds instructions [begin, end).
  int end = 0;
  std::vector<int> successors;
  std::vector<int> predecessors;
  bool leaves_listing = false;  ///< Control may go on in code that isn't shown.
  int rank = kNone;             ///< Position in reverse postorder; kNone if unreachable.
  int first_visit = 0;          ///< Depth-first numbers of the block and of its last descendant.
  int last_descendant = 0;
};

/// A call falls through to the next instruction; its target is a further root of the graph.
struct FlowGraph {
  std::vector<Block> blocks;
  std::vector<int> block_of;             ///< Each instruction's block.
  std::vector<int> roots;                ///< The entry, then subroutines in listing order.
  std::vector<int> order;                ///< Reachable blocks in reverse postorder.
  std::unordered_map<int, int> callees;  ///< Maps a call to its subroutine's position in roots.
  int unresolved_branches = 0;           ///< Direct branches whose target isn't in the listing.
  bool has_indirect_branch = false;      ///< Such a branch's targets are guessed.

  bool is_ancestor(int ancestor, int block) const {
    return blocks[ancestor].first_visit <= blocks[block].first_visit &&
           blocks[block].first_visit <= blocks[ancestor].last_descendant;
  }
  /// Returns the position in `roots` of the function that holds the instruction.
  size_t root_of(int instruction) const {
    return std::ranges::upper_bound(roots, block_of[instruction]) - roots.begin() - 1;
  }
  /// Returns one past the last instruction of roots[root]'s code.
  int end_of_root(size_t root) const {
    return root + 1 < roots.size() ? blocks[roots[root + 1]].begin : blocks.back().end;
  }
};

FlowGraph build_flow_graph(const Function& function);

}  // namespace opsmith::sass
