#include "sass/flow_graph.h"

#include <algorithm>

namespace opsmith::sass {
namespace {

using Kind = Operand::Kind;

bool is_direct_branch(const Instruction& instruction) { return instruction.is({"BRA", "JMP"}); }
bool is_indirect_branch(const Instruction& instruction) {
  return instruction.is({"BRX", "BRXU", "JMX", "JMXU"});
}
bool is_exit(const Instruction& instruction) {
  return instruction.is({"EXIT", "RET", "KILL"}) || (instruction.is({"BPT"}) && instruction.has("TRAP"));
}
bool ends_block(const Instruction& instruction) {
  return is_direct_branch(instruction) || is_indirect_branch(instruction) || is_exit(instruction);
}

// Besides a guard, a condition may be an operand: "BRA P1, target" or "BRA.DIV UR4, target".
bool falls_through(const Instruction& instruction) {
  if (!ends_block(instruction) || instruction.predicated() || instruction.never_runs()) return true;
  if (is_direct_branch(instruction)) {
    return instruction.operands.size() > 1 || instruction.has("DIV") || instruction.has("CONV");
  }
  return instruction.is({"EXIT"}) && !instruction.operands.empty();
}

std::optional<std::uint64_t> numeric_target(const Instruction& instruction) {
  if (instruction.operands.empty() || !instruction.operands.back().is(Kind::kInteger)) return std::nullopt;
  return static_cast<std::uint64_t>(instruction.operands.back().value);
}

// Infers the first instruction's address in a listing without addresses. A function ends with a branch to
// itself after its last exit, so that branch's target reveals the base.
std::uint64_t infer_base(const std::vector<Instruction>& code) {
  size_t last = code.size() - 1;
  while (last > 0 && code[last].is({"NOP"})) --last;
  const auto target = numeric_target(code[last]);
  const bool self_branch = last > 0 && target && is_direct_branch(code[last]) && !falls_through(code[last]) &&
                           !falls_through(code[last - 1]);
  return self_branch && *target >= last * kInstructionBytes ? *target - last * kInstructionBytes : 0;
}

class Targets {
 public:
  explicit Targets(const Function& function) : function_(function) {
    const auto& code = function.code;
    const bool addressed =
        std::ranges::all_of(code, [](const auto& each) { return each.address.has_value(); });
    const std::uint64_t base = addressed ? 0 : infer_base(code);
    for (size_t i = 0; i < code.size(); ++i) {
      by_address_.emplace(addressed ? code[i].address.value_or(0) : base + i * kInstructionBytes, i);
    }
    // A debugger prints absolute addresses and relative targets; a profiler may do the opposite.
    if (addressed) shift_ = code[0].address.value_or(0) - infer_base(code);
  }

  int of_label(const std::string& label) const {
    const auto found = function_.labels.find(label);
    const bool inside = found != function_.labels.end() && found->second < std::ssize(function_.code);
    return inside ? found->second : kNone;
  }

  int of(const Instruction& instruction) const {
    if (const auto address = numeric_target(instruction)) {
      auto found = by_address_.find(*address);
      if (found == by_address_.end()) found = by_address_.find(*address + shift_);
      return found == by_address_.end() ? kNone : found->second;
    }
    return instruction.operands.empty() ? kNone : of_label(instruction.operands.back().label);
  }

 private:
  const Function& function_;
  std::unordered_map<std::uint64_t, int> by_address_;
  std::uint64_t shift_ = 0;
};

std::vector<int> jump_targets(const Instruction& instruction, const Targets& targets) {
  std::vector<int> found;
  if (instruction.never_runs()) return found;
  if (is_direct_branch(instruction)) found.push_back(targets.of(instruction));
  if (is_indirect_branch(instruction)) {
    for (const std::string& label : instruction.branch_targets) found.push_back(targets.of_label(label));
  }
  return found;
}

// Such a call adds a register to its label, which is therefore not the callee.
bool is_indirect_call(const Instruction& instruction) {
  return instruction.is({"CALL"}) && !instruction.operands.empty() &&
         instruction.operands[0].is(Kind::kRegister);
}

int call_target(const Instruction& instruction, const Targets& targets) {
  const bool direct = instruction.is({"CALL"}) && !instruction.has("ABS") && !is_indirect_call(instruction);
  return direct ? targets.of(instruction) : kNone;
}

void split_into_blocks(const std::vector<Instruction>& code, const Targets& targets, FlowGraph& graph) {
  std::vector<bool> leader(code.size() + 1);
  leader[0] = true;
  for (size_t i = 0; i < code.size(); ++i) {
    if (ends_block(code[i])) leader[i + 1] = true;
    if (const int callee = call_target(code[i], targets); callee != kNone) leader[callee] = true;
    for (const int target : jump_targets(code[i], targets)) {
      if (target != kNone) leader[target] = true;
    }
  }
  for (int i = 0; i < std::ssize(code); ++i) {
    if (leader[i]) graph.blocks.emplace_back().begin = i;
    graph.blocks.back().end = i + 1;
    graph.block_of.push_back(static_cast<int>(graph.blocks.size()) - 1);
  }
}

void find_subroutines(const std::vector<Instruction>& code, const Targets& targets, FlowGraph& graph) {
  graph.roots = {0};
  for (int i = 0; i < std::ssize(code); ++i) {
    if (const int callee = call_target(code[i], targets); callee != kNone)
      graph.roots.push_back(graph.block_of[callee]);
  }
  std::ranges::sort(graph.roots);
  graph.roots.erase(std::unique(graph.roots.begin(), graph.roots.end()), graph.roots.end());
}

void find_callees(const std::vector<Instruction>& code, const Targets& targets, FlowGraph& graph) {
  for (int i = 0; i < std::ssize(code); ++i) {
    if (const int callee = call_target(code[i], targets); callee != kNone)
      graph.callees[i] = static_cast<int>(graph.root_of(callee));
  }
}

void link(FlowGraph& graph, int from, int to) {
  graph.blocks[from].successors.push_back(to);
  graph.blocks[to].predecessors.push_back(from);
}

void link_blocks(const std::vector<Instruction>& code, const Targets& targets, FlowGraph& graph) {
  for (int from = 0; from < std::ssize(graph.blocks); ++from) {
    const Instruction& last = code[graph.blocks[from].end - 1];
    for (const int target : jump_targets(last, targets)) {
      if (target != kNone) {
        link(graph, from, graph.block_of[target]);
      } else {
        graph.blocks[from].leaves_listing = true;
        ++graph.unresolved_branches;
      }
    }
    if (!falls_through(last)) continue;
    if (from + 1 < std::ssize(graph.blocks)) {
      link(graph, from, from + 1);
    } else {
      graph.blocks[from].leaves_listing = true;
    }
  }
}

bool is_orphan(const Block& block, const std::vector<Instruction>& code) {
  return block.predecessors.empty() && !code[block.begin].is({"NOP"});
}

// Only nvdisasm names a switch's cases. Elsewhere they show as blocks that nothing else leads to.
void link_switch_cases(const std::vector<Instruction>& code, FlowGraph& graph) {
  int open_switch = kNone;
  for (int index = 0; index < std::ssize(graph.blocks); ++index) {
    const Block& block = graph.blocks[index];
    if (std::ranges::binary_search(graph.roots, index)) {
      open_switch = kNone;
    } else if (is_orphan(block, code) && open_switch != kNone) {
      link(graph, open_switch, index);
    }
    if (is_indirect_branch(code[block.end - 1]) && code[block.end - 1].branch_targets.empty()) {
      open_switch = index;
      graph.has_indirect_branch = true;
    }
  }
}

// Nothing leads to a function that is called only through a pointer.
void find_indirect_subroutines(const std::vector<Instruction>& code, FlowGraph& graph) {
  if (std::ranges::none_of(code, is_indirect_call)) return;
  std::vector<int> roots;
  for (int index = 0; index < std::ssize(graph.blocks); ++index) {
    if (is_orphan(graph.blocks[index], code) || std::ranges::binary_search(graph.roots, index))
      roots.push_back(index);
  }
  graph.roots = std::move(roots);
}

// The search is iterative, since recursion would overflow the stack on a long kernel.
void number_depth_first(FlowGraph& graph) {
  int visits = 0;
  std::vector<std::pair<int, size_t>> stack;
  const auto enter = [&](int block) {
    if (graph.blocks[block].first_visit != 0) return;
    graph.blocks[block].first_visit = ++visits;
    stack.emplace_back(block, 0);
  };
  for (const int root : graph.roots) {
    for (enter(root); !stack.empty();) {
      const auto [index, next] = stack.back();
      Block& block = graph.blocks[index];
      if (next < block.successors.size()) {
        ++stack.back().second;
        enter(block.successors[next]);
      } else {
        block.last_descendant = visits;
        graph.order.push_back(index);
        stack.pop_back();
      }
    }
  }
  std::ranges::reverse(graph.order);
  for (int rank = 0; rank < std::ssize(graph.order); ++rank) graph.blocks[graph.order[rank]].rank = rank;
  for (Block& block : graph.blocks) {
    std::erase_if(block.predecessors, [&](int from) { return graph.blocks[from].rank == kNone; });
  }
}

}  // namespace

FlowGraph build_flow_graph(const Function& function) {
  const Targets targets(function);
  FlowGraph graph;
  split_into_blocks(function.code, targets, graph);
  find_subroutines(function.code, targets, graph);
  link_blocks(function.code, targets, graph);
  link_switch_cases(function.code, graph);
  find_indirect_subroutines(function.code, graph);
  find_callees(function.code, targets, graph);
  number_depth_first(graph);
  return graph;
}

}  // namespace opsmith::sass
