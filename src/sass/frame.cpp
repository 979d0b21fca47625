#include "sass/frame.h"

#include <algorithm>
#include <bitset>
#include <set>
#include <unordered_set>

#include "sass/callee_saves.h"
#include "sass/induction.h"

namespace opsmith::sass {
namespace {

using Role = FrameAccess::Role;
constexpr int kVisitsBeforeWidening = 8;
// Indexed accesses that start closer together than this are assumed to be in one array.
constexpr std::int64_t kSmallestArray = 32;

struct Subroutine {
  std::bitset<kRegisterCount> writes;
  bool may_read_frame = false;
};

class FrameAnalysis {
 public:
  FrameAnalysis(const Function& function, const FlowGraph& graph, const LoopForest& forest)
      : code_(function.code),
        graph_(graph),
        forest_(forest),
        inductions_(Induction::of_loops(function, graph, forest)),
        entries_(graph.blocks.size()) {
    for (size_t root = 0; root < graph.roots.size(); ++root) {
      Subroutine& subroutine = subroutines_.emplace_back();
      for (int i = graph.blocks[graph.roots[root]].begin; i < graph.end_of_root(root); ++i) {
        const auto [first, count] = code_[i].written();
        for (int reg = first; reg < first + count; ++reg) subroutine.writes.set(reg);
        subroutine.may_read_frame |= code_[i].is({"LDL", "LD", "CALL"});
      }
      subroutine.writes.reset(kStackPointer);
    }
    propagate();
  }

  Frame collect() const {
    Frame frame;
    bool address_stored = false;
    std::vector<int> generic_loads;
    for (size_t block = 0; block < graph_.blocks.size(); ++block) {
      const auto& entry = entries_[block];
      if (!entry) continue;
      Registers state = *entry;
      for (int i = graph_.blocks[block].begin; i < graph_.blocks[block].end; ++i) {
        if (const auto access = access_of(i, state)) {
          frame.accesses.push_back(*access);
        } else if (code_[i].is({"LD"})) {
          generic_loads.push_back(i);
        }
        address_stored |= stores_frame_address(code_[i], state);
        execute(i, state);
        if (const Value top = state.get(kStackPointer); top.in_frame && top.exact()) {
          frame.bytes = std::max(frame.bytes, static_cast<int>(-top.low));
        }
      }
    }
    // Once an address is in memory, any pointer might be a copy of it.
    if (address_stored) {
      for (const int load : generic_loads) frame.accesses.push_back({load, Role::kOpaque});
      std::ranges::sort(frame.accesses, {}, &FrameAccess::instruction);
    }
    return frame;
  }

 private:
  static bool stores_frame_address(const Instruction& instruction, const Registers& state) {
    if (!instruction.is({"ST", "STG", "STS", "STL"}) || instruction.operands.empty()) return false;
    const int first = instruction.operands.back().reg;
    for (int part = 0; first != kNoRegister && part * 4 < instruction.access_bytes(); ++part) {
      if (state.get(first + part).in_frame) return true;
    }
    return false;
  }

  std::optional<FrameAccess> access_of(int index, const Registers& state) const {
    const Instruction& instruction = code_[index];
    if (instruction.never_runs()) return std::nullopt;
    if (instruction.is({"CALL", "RET"})) {
      const auto callee = graph_.callees.find(index);
      if (callee != graph_.callees.end() && !subroutines_[callee->second].may_read_frame) return std::nullopt;
      return FrameAccess{index, Role::kOpaque};
    }
    const Operand* memory = instruction.memory();
    if (memory == nullptr) return std::nullopt;
    const Value address = state.address(*memory);
    if (instruction.is({"LDL"})) return FrameAccess{index, Role::kLoad, address};
    if (instruction.is({"STL"})) return FrameAccess{index, Role::kStore, address};
    if (!address.in_frame) return std::nullopt;
    if (instruction.is({"LD", "ST", "ATOM"})) return FrameAccess{index, Role::kGeneric, address};
    if (!is_known_opcode(instruction.opcode)) return FrameAccess{index, Role::kOpaque};
    return std::nullopt;
  }

  void execute(int index, Registers& state) const {
    state.execute(code_[index]);
    if (!code_[index].is({"CALL"})) return;
    const auto callee = graph_.callees.find(index);
    if (callee == graph_.callees.end()) return;
    const auto& writes = subroutines_[callee->second].writes;
    for (int reg = 0; reg < kRegisterCount; ++reg) {
      if (writes[reg]) state.set(reg, join(state.get(reg), {}));
    }
  }

  // Returns whether the state at `to` changed.
  bool flow(int from, int to, Registers state, bool widen) {
    auto& entry = entries_[to];
    const bool back = from != kNone && graph_.blocks[to].rank <= graph_.blocks[from].rank;
    if (const int loop = forest_.loop_of[to]; loop != kNone && forest_.loops[loop].header == to) {
      if (back && entry) {
        inductions_[loop].copy_counters(*entry, state);
      } else {
        inductions_[loop].cover_iterations(state);
      }
    }
    if (entry) return entry->merge(state, widen || back);
    entry = std::move(state);
    return true;
  }

  void propagate() {
    std::set<int> pending;  // ranks
    std::vector<int> visits(graph_.blocks.size());
    for (const int root : graph_.roots) {
      Registers start;
      start.set(kStackPointer, Value::stack_top());
      flow(kNone, root, start, false);
      pending.insert(graph_.blocks[root].rank);
    }
    while (!pending.empty()) {
      const int index = graph_.order[pending.extract(pending.begin()).value()];
      const Block& block = graph_.blocks[index];
      ++visits[index];
      Registers state = entries_[index].value_or(Registers());
      for (int i = block.begin; i < block.end; ++i) execute(i, state);
      for (const int to : block.successors) {
        if (flow(index, to, state, visits[to] > kVisitsBeforeWidening))
          pending.insert(graph_.blocks[to].rank);
      }
    }
  }

  const std::vector<Instruction>& code_;
  const FlowGraph& graph_;
  const LoopForest& forest_;
  std::vector<Induction> inductions_;
  std::vector<Subroutine> subroutines_;
  std::vector<std::optional<Registers>> entries_;
};

// One access that shows a spill marks all the others to its slot.
void mark_spills(const std::vector<Instruction>& code, Frame& frame) {
  std::unordered_set<std::int64_t> slots;
  for (const FrameAccess& access : frame.accesses) {
    if (access.fixed() && code[access.instruction].shows_spill()) slots.insert(access.address.low);
  }
  for (FrameAccess& access : frame.accesses) {
    access.spill =
        code[access.instruction].marked_spill || (access.fixed() && slots.contains(access.address.low));
  }
}

void assign_extents(const std::vector<Instruction>& code, Frame& frame) {
  Extent& whole = frame.extent;
  whole = {-std::int64_t{frame.bytes}, 0};
  std::set<std::int64_t> array_starts;
  for (const FrameAccess& access : frame.accesses) {
    if (!access.address.in_frame) continue;
    if (!access.fixed()) array_starts.insert(access.address.anchor);
    // An excerpt may not show the frame being reserved.
    if (access.fixed() || frame.bytes == 0) {
      whole.begin = std::min(whole.begin, access.address.anchor);
      whole.end = std::max(whole.end, access.address.anchor + code[access.instruction].access_bytes());
    }
  }
  whole.end = std::max(whole.end, whole.begin + 1);
  const auto inside = [&](std::int64_t offset) { return std::clamp(offset, whole.begin, whole.end - 1); };

  for (FrameAccess& access : frame.accesses) {
    const Value& address = access.address;
    access.possible = access.likely = whole;
    if (!address.in_frame) continue;
    const std::int64_t end = address.high + code[access.instruction].access_bytes();
    access.possible = {inside(address.low), inside(end - 1) + 1};
    access.likely = access.possible;
    if ((address.bounded() && end <= whole.end) || address.descends) continue;
    const auto next_array = array_starts.lower_bound(address.anchor + kSmallestArray);
    access.likely.begin = inside(address.anchor);
    if (next_array != array_starts.end()) access.likely.end = inside(*next_array - 1) + 1;
  }
}

}  // namespace

Frame analyze_frame(const Function& function, const FlowGraph& graph, const LoopForest& forest) {
  const bool uses_frame = std::ranges::any_of(function.code, [](const Instruction& each) {
    const auto is_stack_pointer = [](const Operand* source) { return source->reg == kStackPointer; };
    return each.is({"LDL", "STL"}) || std::ranges::any_of(each.sources(), is_stack_pointer);
  });
  if (!uses_frame) return {};
  Frame frame = FrameAnalysis(function, graph, forest).collect();
  drop_callee_saves(function.code, graph, frame);
  mark_spills(function.code, frame);
  assign_extents(function.code, frame);
  return frame;
}

}  // namespace opsmith::sass
