// A backward liveness analysis of the stack frame finds dead stores. One pass assumes that each load reads
// all that it could, and gives the certain ones. Another assumes its likely extent, and gives the possible
// ones.
#include <algorithm>
#include <set>

#include "sass/frame.h"
#include "sass/frame_bytes.h"

namespace opsmith::sass {
namespace {

using Role = FrameAccess::Role;

class Liveness {
 public:
  Liveness(const Function& function, const FlowGraph& graph, const Frame& frame, bool proving)
      : code_(function.code),
        graph_(graph),
        frame_(frame),
        bytes_(frame),
        proving_(proving),
        accesses_of_(graph.blocks.size()),
        live_in_(graph.blocks.size()) {
    for (int index = static_cast<int>(frame.accesses.size()) - 1; index >= 0; --index) {
      const FrameAccess& access = frame.accesses[index];
      accesses_of_[graph.block_of[access.instruction]].push_back(index);
      if (reads(access)) read_anywhere_ |= bytes_of(access);
    }
    // With edges missing, neither the order of accesses nor their addresses can be trusted.
    edges_missing_ = graph.unresolved_branches > 0 || graph.has_indirect_branch;
    if (edges_missing_ && proving && read_anywhere_.any()) read_anywhere_.set();
  }

  /// Returns, for each access, whether it is a store that nothing reads.
  std::vector<bool> unread_stores() {
    std::vector<bool> unread(frame_.accesses.size());
    std::set<int, std::greater<>> pending;  // ranks
    for (int rank = 0; rank < std::ssize(graph_.order); ++rank) pending.insert(rank);
    while (!pending.empty()) {
      const int block = graph_.order[pending.extract(pending.begin()).value()];
      const ByteSet live = walk_backwards(block, unread);
      if (live == live_in_[block]) continue;
      live_in_[block] = live;
      for (const int from : graph_.blocks[block].predecessors) pending.insert(graph_.blocks[from].rank);
    }
    return unread;
  }

 private:
  bool reads(const FrameAccess& access) const {
    return access.role != Role::kStore && !code_[access.instruction].is({"ST"});
  }

  // A load from an unknown address could read any byte, but no byte counts as likely.
  ByteSet bytes_of(const FrameAccess& access) const {
    if (!proving_ && access.role != Role::kOpaque && !access.address.in_frame) return {};
    return bytes_.touched(access, proving_ ? access.possible : access.likely);
  }

  ByteSet walk_backwards(int index, std::vector<bool>& unread) const {
    const Block& block = graph_.blocks[index];
    ByteSet live;
    for (const int to : block.successors) live |= live_in_[to];
    // An excerpt may end before an exit, and the code after it may read anything.
    if (proving_ && block.leaves_listing && block.end == std::ssize(code_)) live.set();
    for (const int position : accesses_of_[index]) {
      const FrameAccess& access = frame_.accesses[position];
      if (reads(access)) live |= bytes_of(access);
      if (access.role != Role::kStore) continue;
      unread[position] = (bytes_of(access) & (edges_missing_ ? live | read_anywhere_ : live)).none();
      if (access.fixed() && !code_[access.instruction].predicated()) live &= ~bytes_.covered(access.possible);
    }
    return live;
  }

  const std::vector<Instruction>& code_;
  const FlowGraph& graph_;
  const Frame& frame_;
  FrameBytes bytes_;
  bool proving_;
  bool edges_missing_ = false;
  std::vector<std::vector<int>> accesses_of_;  // last first
  std::vector<ByteSet> live_in_;
  ByteSet read_anywhere_;
};

}  // namespace

DeadStores find_dead_stores(const Function& function, const FlowGraph& graph, const Frame& frame) {
  DeadStores dead;
  if (frame.accesses.empty()) return dead;
  const std::vector<bool> proven = Liveness(function, graph, frame, true).unread_stores();
  const std::vector<bool> likely = Liveness(function, graph, frame, false).unread_stores();
  // A subroutine stores through its caller's pointers, of which nothing is known here.
  const int end_of_kernel = graph.end_of_root(0);
  for (int index = 0; index < std::ssize(frame.accesses); ++index) {
    const FrameAccess& access = frame.accesses[index];
    if (function.code[access.instruction].marked_spill || access.instruction >= end_of_kernel) continue;
    if (proven[index]) {
      dead.certain.push_back(index);
    } else if (likely[index]) {
      dead.possible.push_back(index);
    }
  }
  return dead;
}

}  // namespace opsmith::sass
