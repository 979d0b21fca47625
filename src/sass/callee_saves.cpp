#include "sass/callee_saves.h"

#include <algorithm>
#include <bitset>
#include <map>

namespace opsmith::sass {
namespace {

using Role = FrameAccess::Role;

// Returns, for each instruction, whether it stores a register that still holds the caller's value. A
// convergence barrier is the caller's too, and is saved by way of a register.
std::vector<bool> stores_of_entry_values(const std::vector<Instruction>& code, const FlowGraph& graph) {
  std::vector<bool> found(code.size());
  for (size_t root = 0; root < graph.roots.size(); ++root) {
    std::bitset<kRegisterCount> changed;
    for (int i = graph.blocks[graph.roots[root]].begin; i < graph.end_of_root(root); ++i) {
      const Instruction& each = code[i];
      if (each.is({"STL"}) && !each.operands.empty() && each.operands.back().is(Operand::Kind::kRegister))
        found[i] = !changed[each.operands.back().reg];
      const auto [first, count] = each.written();
      for (int reg = first; reg < first + count; ++reg) changed[reg] = !each.is({"BMOV"});
    }
  }
  return found;
}

}  // namespace

// A save's slot is written once, with the caller's value, and is read only on the way to a return.
void drop_callee_saves(const std::vector<Instruction>& code, const FlowGraph& graph, Frame& frame) {
  struct Slot {
    int saves = 0;
    int restores = 0;
    int others = 0;
  };
  const std::vector<bool> of_entry_value = stores_of_entry_values(code, graph);
  // Each function numbers its frame from its own entry.
  const auto key = [&](const FrameAccess& access) {
    return std::pair(graph.root_of(access.instruction), access.address.low);
  };
  std::map<std::pair<size_t, std::int64_t>, Slot> slots;
  for (const FrameAccess& access : frame.accesses) {
    if (!access.fixed()) continue;
    const int i = access.instruction;
    const bool returns = code[graph.blocks[graph.block_of[i]].end - 1].is({"RET"});
    Slot& slot = slots[key(access)];
    if (of_entry_value[i] && !code[i].shows_spill()) {
      ++slot.saves;
    } else if (access.role == Role::kLoad && returns && !code[i].shows_spill()) {
      ++slot.restores;
    } else {
      ++slot.others;
    }
  }
  std::erase_if(frame.accesses, [&](const FrameAccess& access) {
    if (!access.fixed()) return false;
    const Slot& slot = slots.at(key(access));
    return slot.saves == 1 && slot.restores > 0 && slot.others == 0;
  });
}

}  // namespace opsmith::sass
