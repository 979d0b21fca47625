#include "sass/induction.h"

#include <algorithm>

namespace opsmith::sass {
namespace {

using Kind = Operand::Kind;
constexpr std::uint8_t kSeveral = 2;

// Returns the c of "reg = reg + c", whichever instruction computes it.
std::optional<std::int64_t> constant_step(const Instruction& instruction, int reg) {
  if (!instruction.is({"IADD3", "UIADD3", "VIADD", "IADD", "IMAD"})) return std::nullopt;
  Registers probe;
  probe.set(reg, Value::stack_top());
  probe.execute(instruction);
  const Value moved = probe.get(reg);
  return moved.in_frame && moved.exact() && moved.low != 0 ? std::optional(moved.low) : std::nullopt;
}

bool sets_predicate(const Instruction& instruction, int predicate) {
  const auto& operands = instruction.operands;
  return std::any_of(operands.begin(), operands.begin() + std::min<std::ptrdiff_t>(2, std::ssize(operands)),
                     [&](const Operand& each) { return each.is(Kind::kPredicate) && each.reg == predicate; });
}

}  // namespace

std::vector<Induction> Induction::of_loops(const Function& function, const FlowGraph& graph,
                                           const LoopForest& forest) {
  std::vector<Induction> all(forest.loops.size());
  // Counts each loop's writes of each register, up to kSeveral. A nested loop's write counts as several.
  std::vector<std::vector<std::uint8_t>> writes_of(forest.loops.size());
  for (size_t index = 0; index < all.size(); ++index) {
    const LoopNode& loop = forest.loops[index];
    std::vector<std::uint8_t> writes = std::move(writes_of[index]);
    writes.resize(kRegisterCount);
    auto& counters = all[index].counters_;
    for (const int block : loop.blocks) {
      for (int i = graph.blocks[block].begin; i < graph.blocks[block].end; ++i) {
        const Instruction& instruction = function.code[i];
        const auto [first, count] = instruction.written();
        for (int reg = first; reg < first + count; ++reg) writes[reg] = writes[reg] == 0 ? 1 : kSeveral;
        if (const auto step = count == 1 ? constant_step(instruction, first) : std::nullopt) {
          counters.push_back({first, *step, i, !forest.guarded[block]});
        }
      }
    }
    std::erase_if(counters, [&](const Counter& counter) { return writes[counter.reg] != 1; });
    all[index].exit_ = all[index].find_exit_test(function, graph, loop, writes);
    if (loop.parent == kNone) continue;
    auto& outer = writes_of[loop.parent];
    outer.resize(kRegisterCount);
    for (int reg = 0; reg < kRegisterCount; ++reg) {
      if (writes[reg] != 0) outer[reg] = kSeveral;
    }
  }
  return all;
}

// Recognises "ISETP.op.AND P, PT, counter, limit, PT ... @P BRA header" in the loop's only latch.
std::optional<Induction::ExitTest> Induction::find_exit_test(const Function& function, const FlowGraph& graph,
                                                             const LoopNode& loop,
                                                             const std::vector<std::uint8_t>& writes) const {
  if (loop.latches.size() != 1) return std::nullopt;
  const Block& latch = graph.blocks[loop.latches[0]];
  const Instruction& branch = function.code[latch.end - 1];
  if (!branch.is({"BRA"}) || !branch.predicated() || latch.successors[0] != loop.header) return std::nullopt;
  int at = latch.end - 2;
  while (at >= latch.begin && !sets_predicate(function.code[at], branch.guard)) --at;
  if (at < latch.begin) return std::nullopt;

  const Instruction& test = function.code[at];
  const auto& operands = test.operands;
  if (!test.is({"ISETP", "UISETP"}) || !test.has("AND") || test.predicated() || operands.size() != 5 ||
      operands[0].reg != branch.guard || !operands[2].is(Kind::kRegister)) {
    return std::nullopt;
  }
  const auto counter = std::ranges::find(counters_, operands[2].reg, &Counter::reg);
  const bool limit_varies = operands[3].is(Kind::kRegister) && writes[operands[3].reg] != 0;
  if (counter == counters_.end() || !counter->every_iteration || limit_varies) return std::nullopt;

  const auto continues_if = [&](std::string_view relation, std::string_view opposite) {
    return test.has(branch.guard_negated ? opposite : relation);
  };
  const bool up = counter->step > 0;
  const bool inclusive = up ? continues_if("LE", "GT") : continues_if("GE", "LT");
  const bool exclusive =
      continues_if("NE", "EQ") || (up ? continues_if("LT", "GE") : continues_if("GT", "LE"));
  if (!inclusive && !exclusive) return std::nullopt;
  const bool stepped_first = counter->instruction < at || counter->instruction >= latch.end;
  return ExitTest{*counter, operands[3], stepped_first, inclusive};
}

// Returns an upper bound on the number of times that the loop takes its back edge.
std::optional<std::int64_t> Induction::max_back_edges(const Registers& entry) const {
  if (!exit_) return std::nullopt;
  const Value start = entry.get(exit_->counter.reg);
  const Value limit = entry.read(exit_->limit);
  if (!start.bounded() || !limit.bounded() || start.in_frame != limit.in_frame) return std::nullopt;
  const std::int64_t stride = std::abs(exit_->counter.step);
  const std::int64_t distance = (exit_->counter.step > 0 ? limit.high - start.low : start.high - limit.low) +
                                (exit_->inclusive ? 1 : 0) - (exit_->stepped_first ? stride : 0);
  if (distance < 0) return std::nullopt;
  return (distance + stride - 1) / stride;
}

void Induction::cover_iterations(Registers& entry) const {
  const Value steps{0, std::min(max_back_edges(entry).value_or(Value::kUnbounded), Value::kUnbounded)};
  for (const Counter& counter : counters_)
    entry.set(counter.reg, entry.get(counter.reg) + steps * counter.step);
}

void Induction::copy_counters(const Registers& covered, Registers& state) const {
  for (const Counter& counter : counters_) state.set(counter.reg, covered.get(counter.reg));
}

}  // namespace opsmith::sass
