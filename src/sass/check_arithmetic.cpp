// Finds float64 arithmetic and divisions in the hot loops of a kernel that needs neither.
#include <algorithm>

#include "sass/findings.h"
#include "sass/float64_flow.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

// A division takes about 20 issue slots. It is reported only if it is at least 5% of its loop.
constexpr int kLoopInstructionsPerDivision = 400;

// Every integer division starts from a reciprocal of the divisor, rounded up.
bool starts_integer_division(const Instruction& each) { return each.is({"I2F"}) && each.has("RP"); }

bool converts_float64(const Instruction& each) { return each.is({"F2F"}) && each.has("F64"); }

// An integer kernel may use float64 for its 53 exact bits, which fp32 can't replace.
bool has_narrower_floats(const std::vector<Instruction>& code) {
  return std::ranges::any_of(code, converts_float64) ||
         std::ranges::count_if(code, &Instruction::is_float32_arithmetic) >
             std::ranges::count_if(code, &Instruction::is_float64_arithmetic);
}

// Finds the float64 instructions of hot loops that serve no float64 data. A kernel that has such data also
// computes its scales and coordinates in float64, so there only a loop that promotes narrower data counts.
std::vector<int> find_promotions(const Analysis& analysis) {
  const auto& code = analysis.code;
  if (analysis.hot_loops.empty() || std::ranges::none_of(code, uses_float64) || !has_narrower_floats(code))
    return {};
  const std::vector<Float64Use> uses = trace_float64(code, analysis.graph);
  const bool has_float64_data = std::ranges::any_of(uses, &Float64Use::on_float64_data);
  const auto is_promoted = [&](int i) {
    return !converts_float64(code[i]) && (!has_float64_data || uses[i].on_widened_data);
  };
  std::vector<int> found;
  for (const LoopNode& loop : analysis.hot_loops) {
    std::vector<int> body = analysis.unguarded_body(loop);
    std::erase_if(body, [&](int i) { return !uses_float64(code[i]) || uses[i].on_float64_data; });
    if (std::ranges::any_of(body, is_promoted)) found.insert(found.end(), body.begin(), body.end());
  }
  return found;
}

struct Divisions {
  std::vector<int> floating;
  std::vector<int> integer;
};

// A 64-bit division and a reciprocal test their operands, and call a subroutine for the hard case. So the
// call lies one branch off the path of every iteration.
void add_called_divisions(const Analysis& analysis, const LoopNode& loop, const std::vector<bool>& divides,
                          Divisions& found) {
  for (const int i : analysis.body(loop)) {
    const auto callee = analysis.graph.callees.find(i);
    if (callee == analysis.graph.callees.end()) continue;
    const int block = analysis.graph.block_of[i];
    const auto& predecessors = analysis.graph.blocks[block].predecessors;
    if (analysis.forest.guarded[block] &&
        (predecessors.size() != 1 || analysis.forest.guarded[predecessors[0]]))
      continue;
    if (divides[callee->second]) {
      found.integer.push_back(i);
    } else if (contains(analysis.code[i].text, "rcp_rn_f32")) {
      found.floating.push_back(i);
    }
  }
}

Divisions find_divisions(const Analysis& analysis) {
  std::vector<bool> divides;
  for (size_t root = 0; root < analysis.graph.roots.size(); ++root) {
    const auto code = analysis.code.begin();
    divides.push_back(std::any_of(code + analysis.graph.blocks[analysis.graph.roots[root]].begin,
                                  code + analysis.graph.end_of_root(root), starts_integer_division));
  }
  Divisions all;
  for (const LoopNode& loop : analysis.hot_loops) {
    Divisions found;
    for (const int i : analysis.unguarded_body(loop)) {
      if (analysis.code[i].is({"FCHK"})) found.floating.push_back(i);
      if (starts_integer_division(analysis.code[i])) found.integer.push_back(i);
    }
    add_called_divisions(analysis, loop, divides, found);
    if ((std::ssize(found.floating) + std::ssize(found.integer)) * kLoopInstructionsPerDivision < loop.size)
      continue;
    all.floating.insert(all.floating.end(), found.floating.begin(), found.floating.end());
    all.integer.insert(all.integer.end(), found.integer.begin(), found.integer.end());
  }
  return all;
}

}  // namespace

void check_float64(const Analysis& analysis, KernelReport& report) {
  const std::vector<int> found = find_promotions(analysis);
  if (found.empty()) return;
  Finding& finding = add_finding(analysis, report, kFloat64, found);
  finding.summary =
      concat(counted(found.size(), "float64 instruction"), " in an fp32 kernel, ", placement(finding));
  finding.cause =
      "A literal without its f (0.1), a double variable or a double function promotes the expression. "
      "float64 runs at half of fp32's rate on data-centre GPUs and at 1/64 on the others, and each "
      "conversion is slower still.";
  finding.remedy =
      "Write 0.1f, and call the float functions (expf, sqrtf). For an accurate sum, add in blocks or use "
      "compensated summation.";
}

void check_divisions(const Analysis& analysis, KernelReport& report) {
  const Divisions divisions = find_divisions(analysis);
  if (!divisions.floating.empty()) {
    Finding& finding = add_finding(analysis, report, kSlowDivision, divisions.floating);
    finding.summary =
        concat(counted(divisions.floating.size(), "IEEE fp32 division"), " ", placement(finding));
    finding.cause =
        "A correctly rounded a / b takes a reciprocal, several FFMA, a range check and a branch to a slow "
        "path.";
    finding.remedy =
        "Multiply by a reciprocal computed outside the loop, or use __fdividef(a, b), which is good to 2 "
        "ulp.";
  }
  if (!divisions.integer.empty()) {
    Finding& finding = add_finding(analysis, report, kSlowDivision, divisions.integer);
    finding.summary = concat(counted(divisions.integer.size(), "integer division"), " by a run-time value ",
                             placement(finding));
    finding.cause =
        "GPUs have no integer divider: / and % take about 20 instructions for 32 bits, and about 80 for 64.";
    finding.remedy =
        "Make the divisor a compile-time constant, advance quotient and remainder by addition, or precompute "
        "a multiplier (cutlass::FastDivmod). Use 32-bit indices where they fit.";
  }
}

}  // namespace opsmith::sass
