#include "sass/float64_flow.h"

#include <array>
#include <cstdint>
#include <cstdlib>
#include <set>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

// Registers have no types, so each carries marks that say where its bits came from or go to.
using Marks = std::uint8_t;
constexpr Marks kLoaded = 1;   // from memory, with no conversion since
constexpr Marks kWidened = 2;  // from memory, and then converted to float64
constexpr Marks kSymbol = 4;   // the address of a table in the module, such as sin's coefficients
constexpr Marks kStored = 8;   // goes to memory with no further conversion

using State = std::array<Marks, kRegisterCount>;

bool computes_float64(const Instruction& each) { return each.is_float64_arithmetic() || each.is({"DSETP"}); }
bool converts(const Instruction& each) { return each.is({"F2F", "F2I", "I2F"}); }
bool widens(const Instruction& each) { return each.is({"F2F"}) && each.modifiers.starts_with(".F64"); }
bool stores(const Instruction& each) {
  return each.is({"ST", "STG", "STS", "RED", "REDG", "ATOM", "ATOMG", "ATOMS"});
}

// A predicated write may leave the old value. But if the new one has another type, whatever reads it has the
// same predicate.
bool replaces(const Instruction& each) {
  return !each.predicated() || converts(each) || each.is_float32_arithmetic() || each.is({"HADD2", "F2FP"});
}

template <class Visitor>
void for_each_source(const Instruction& each, Visitor visit) {
  const int width = stores(each) ? std::max(1, each.access_bytes() / 4) : computes_float64(each) ? 2 : 1;
  for (const Operand* source : each.sources()) {
    if (!source->is(Operand::Kind::kRegister)) continue;
    for (int reg = source->reg; reg < std::min(source->reg + width, kRegisterCount); ++reg) visit(reg);
  }
}

Marks marks_of_load(const Operand& memory, const State& state) {
  const auto is_symbol = [&](int reg) { return reg != kNoRegister && (state[reg] & kSymbol) != 0; };
  return is_symbol(memory.reg) || is_symbol(memory.uniform) ? 0 : kLoaded;
}

void step_forwards(const Instruction& each, State& state, Float64Use& use) {
  Marks marks = 0;
  for_each_source(each, [&](int reg) { marks |= state[reg]; });
  if (widens(each)) {
    marks = (marks & kLoaded) != 0 ? kWidened : 0;
  } else if (const Operand* memory = each.memory()) {
    marks = marks_of_load(*memory, state);
  } else if (contains(each.text, "c[0x4][") || contains(each.text, "32@lo(")) {
    marks |= kSymbol;
  }
  if (uses_float64(each)) use = {(marks & kLoaded) != 0, (marks & kWidened) != 0};
  if (converts(each) && !widens(each)) marks = 0;
  const auto [first, count] = each.written();
  for (int reg = first; reg < first + count; ++reg) state[reg] = replaces(each) ? marks : state[reg] | marks;
}

void step_backwards(const Instruction& each, State& state, Float64Use& use) {
  int stored = 0;
  const auto [first, count] = each.written();
  for (int reg = first; reg < first + count; ++reg) {
    stored += state[reg] != 0 ? 1 : 0;
    if (replaces(each)) state[reg] = 0;
  }
  // Half of a float64 is never stored alone, so that mark belongs to a later use of the register.
  if (computes_float64(each) || widens(each)) {
    if (stored < 2) return;
    use.on_float64_data = true;
  }
  if (stores(each) || (stored > 0 && !converts(each)))
    for_each_source(each, [&](int reg) { state[reg] = kStored; });
}

// Runs `visit` on each block until no mark spreads further along the edges, or against them.
template <class Visitor>
void spread(const FlowGraph& graph, bool forwards, Visitor visit) {
  std::vector<State> entries(graph.blocks.size());
  const auto turn = [&](int block) { return graph.blocks[block].rank * (forwards ? 1 : -1); };
  std::set<int> pending;
  for (const int block : graph.order) pending.insert(turn(block));
  while (!pending.empty()) {
    const int index = graph.order[std::abs(pending.extract(pending.begin()).value())];
    const Block& block = graph.blocks[index];
    State state = entries[index];
    for (int i = block.begin; i < block.end; ++i)
      visit(forwards ? i : block.end - 1 - (i - block.begin), state);
    for (const int next : forwards ? block.successors : block.predecessors) {
      const State old = entries[next];
      for (size_t reg = 0; reg < state.size(); ++reg) entries[next][reg] |= state[reg];
      if (entries[next] != old) pending.insert(turn(next));
    }
  }
}

}  // namespace

bool uses_float64(const Instruction& instruction) {
  return computes_float64(instruction) || (instruction.is({"F2F"}) && instruction.has("F64"));
}

std::vector<Float64Use> trace_float64(const std::vector<Instruction>& code, const FlowGraph& graph) {
  std::vector<Float64Use> uses(code.size());
  spread(graph, true, [&](int i, State& state) { step_forwards(code[i], state, uses[i]); });
  spread(graph, false, [&](int i, State& state) { step_backwards(code[i], state, uses[i]); });
  return uses;
}

}  // namespace opsmith::sass
