#include "sass/loops.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr int kLongestPoll = 16;        // instructions
constexpr int kLongestReduction = 100;  // instructions from the reduction's loop to its conversion
constexpr double kAssumedTrips = 8;
constexpr double kHotShare = 0.125;  // of the heaviest loop's weight

// Tarjan's method: from the last header to the first, gather what reaches a latch, and merge it into the
// header. An edge that enters a loop elsewhere than at its header is ignored.
void nest_loops(const FlowGraph& graph, LoopForest& forest) {
  std::vector<int> merged_into(graph.blocks.size());
  std::iota(merged_into.begin(), merged_into.end(), 0);
  const auto representative = [&](int block) {
    while (merged_into[block] != block) block = merged_into[block] = merged_into[merged_into[block]];
    return block;
  };
  std::vector<int> headers = graph.order;
  std::ranges::sort(headers, std::greater(), [&](int block) { return graph.blocks[block].first_visit; });
  for (const int header : headers) {
    LoopNode loop;
    loop.header = header;
    for (const int from : graph.blocks[header].predecessors) {
      if (graph.is_ancestor(header, from)) loop.latches.push_back(from);
    }
    if (loop.latches.empty()) continue;
    const int index = static_cast<int>(forest.loops.size());
    forest.loop_of[header] = index;
    for (std::vector<int> pending = loop.latches; !pending.empty();) {
      const int block = representative(pending.back());
      pending.pop_back();
      if (block == header || !graph.is_ancestor(header, block)) continue;
      merged_into[block] = header;
      (forest.loop_of[block] == kNone ? forest.loop_of[block] : forest.loops[forest.loop_of[block]].parent) =
          index;
      const auto& predecessors = graph.blocks[block].predecessors;
      pending.insert(pending.end(), predecessors.begin(), predecessors.end());
    }
    forest.loops.push_back(std::move(loop));
  }
  for (const int block : graph.order) {
    if (forest.loop_of[block] == kNone) continue;
    LoopNode& loop = forest.loops[forest.loop_of[block]];
    loop.blocks.push_back(block);
    loop.size += graph.blocks[block].end - graph.blocks[block].begin;
  }
  for (const LoopNode& loop : forest.loops) {
    if (loop.parent != kNone) forest.loops[loop.parent].size += loop.size;
  }
}

// In topological order, a block runs on every iteration unless an edge of its loop jumps over it.
void mark_guarded_blocks(const FlowGraph& graph, LoopForest& forest) {
  std::vector<int> furthest_jump(forest.loops.size(), 0);
  for (const int index : graph.order) {
    const Block& block = graph.blocks[index];
    if (const int loop = forest.loop_of[index]; loop != kNone)
      forest.guarded[index] = furthest_jump[loop] > block.rank;
    for (const int to : block.successors) {
      int loop = forest.loop_of[to];
      const bool back = graph.blocks[to].rank <= block.rank;
      if (loop != kNone && !back && forest.loops[loop].header == to) loop = forest.loops[loop].parent;
      if (loop == kNone) continue;
      // A short way back to the header retries a barrier: the rest of the loop still runs afterwards.
      if (back && to == index && forest.loops[loop].latches.size() > 1) continue;
      const int jump = back ? std::numeric_limits<int>::max() : graph.blocks[to].rank;
      furthest_jump[loop] = std::max(furthest_jump[loop], jump);
    }
  }
}

template <class Predicate>
bool any_in(const LoopNode& loop, const Function& function, const FlowGraph& graph, Predicate matches) {
  return std::ranges::any_of(loop.blocks, [&](int block) {
    const auto code = function.code.begin();
    return std::any_of(code + graph.blocks[block].begin, code + graph.blocks[block].end, matches);
  });
}

bool is_poll(const LoopNode& loop, const Function& function, const FlowGraph& graph) {
  const auto waits = [](const Instruction& each) {
    return each.is({"NANOSLEEP", "USETMAXREG"}) || (each.is({"SYNCS"}) && each.has("PHASECHK")) ||
           (each.is({"LDG", "LD"}) && each.has("STRONG")) ||
           (each.opcode.starts_with("ATOM") && (each.has("CAS") || each.has("CAST")));
  };
  const auto works = [](const Instruction& each) {
    return each.is_tensor_core() || each.is({"UTMALDG", "UBLKCP", "LDGSTS", "STG", "FFMA"});
  };
  return loop.size == 1 || (loop.size <= kLongestPoll && any_in(loop, function, graph, waits) &&
                            !any_in(loop, function, graph, works));
}

// sinf, cosf and tanf inline a Payne-Hanek reduction for |x| >= 105615. It multiplies in a loop into a
// local array and ends by converting to float64, and almost never runs.
void mark_argument_reductions(const Function& function, const FlowGraph& graph, LoopForest& forest) {
  const auto& code = function.code;
  const auto tests_threshold = [](const Instruction& each) {
    return each.is({"FSETP"}) && each.text.find(", 105615,") != std::string::npos;
  };
  if (std::ranges::none_of(code, tests_threshold)) return;
  for (LoopNode& loop : forest.loops) {
    const auto multiplies = [](const Instruction& each) {
      return each.is({"IMAD"}) && each.has("WIDE") && each.has("U32");
    };
    if (loop.blocks.size() != 1 || loop.size > kLongestReduction / 2 ||
        !any_in(loop, function, graph, multiplies))
      continue;
    const int begin = graph.blocks[loop.header].begin;
    const int limit = std::min<int>(begin + kLongestReduction, static_cast<int>(code.size()));
    const auto end = std::find_if(code.begin() + begin, code.begin() + limit, [](const Instruction& each) {
      return each.is({"I2F"}) && each.has("F64") && each.has("S64");
    });
    const auto tests_again = std::any_of(code.begin() + begin, end, tests_threshold);
    if (end == code.begin() + limit || tests_again) continue;
    loop.incidental = true;
    std::fill(forest.slow_path.begin() + begin, forest.slow_path.begin() + (end - code.begin()), true);
  }
}

// sin, cos and tan call the same reduction for |x| >= 2^31. Listings may not name the subroutine, so it is
// known by the low word of its pi/4.
void mark_float64_reductions(const Function& function, const FlowGraph& graph, LoopForest& forest) {
  for (size_t root = 0; root < graph.roots.size(); ++root) {
    const int begin = graph.blocks[graph.roots[root]].begin;
    const int end = graph.end_of_root(root);
    const auto any = [&](auto matches) {
      return std::any_of(function.code.begin() + begin, function.code.begin() + end, matches);
    };
    if (any([](const Instruction& each) { return each.is({"RET"}); }) &&
        any([](const Instruction& each) { return contains(each.text, "0x2168c235"); })) {
      std::fill(forest.slow_path.begin() + begin, forest.slow_path.begin() + end, true);
    }
  }
  for (LoopNode& loop : forest.loops) loop.incidental |= forest.slow_path[graph.blocks[loop.header].begin];
}

void assign_depths(LoopForest& forest) {
  auto& loops = forest.loops;
  std::vector<int> owner(loops.size(), kNone);
  for (int index = static_cast<int>(loops.size()) - 1; index >= 0; --index) {
    LoopNode& loop = loops[index];
    const int outer = loop.parent == kNone ? kNone : owner[loop.parent];
    owner[index] = loop.incidental ? outer : index;
    if (loop.incidental) continue;
    loop.innermost = true;
    loop.depth = outer == kNone ? 1 : loops[outer].depth + 1;
    if (outer != kNone) loops[outer].innermost = false;
  }
  for (const int loop : forest.loop_of) forest.owner_of.push_back(loop == kNone ? kNone : owner[loop]);
}

// If a loop uses tensor cores, it is the mainloop and the only hot one. Otherwise a loop's weight is its
// length times an estimate of its trip count.
void mark_hot_loops(const Function& function, const FlowGraph& graph, LoopForest& forest) {
  const auto multiplies = [&](const LoopNode& loop) {
    return any_in(loop, function, graph, [](const Instruction& each) { return each.is_tensor_core(); });
  };
  const auto weight = [](const LoopNode& loop) {
    return loop.size * std::pow(kAssumedTrips, std::min(loop.depth, 16));
  };
  const bool tensor_kernel = std::ranges::any_of(forest.loops, multiplies);
  double heaviest = 0;
  for (const LoopNode& loop : forest.loops) {
    if (loop.innermost) heaviest = std::max(heaviest, weight(loop));
  }
  for (LoopNode& loop : forest.loops) {
    loop.hot = loop.innermost && (tensor_kernel ? multiplies(loop) : weight(loop) > kHotShare * heaviest);
  }
}

}  // namespace

LoopForest find_loops(const Function& function, const FlowGraph& graph) {
  LoopForest forest;
  forest.loop_of.assign(graph.blocks.size(), kNone);
  forest.guarded.assign(graph.blocks.size(), false);
  forest.slow_path.assign(function.code.size(), false);
  nest_loops(graph, forest);
  mark_guarded_blocks(graph, forest);
  for (LoopNode& loop : forest.loops) loop.incidental = is_poll(loop, function, graph);
  mark_argument_reductions(function, graph, forest);
  mark_float64_reductions(function, graph, forest);
  assign_depths(forest);
  mark_hot_loops(function, graph, forest);
  return forest;
}

}  // namespace opsmith::sass
