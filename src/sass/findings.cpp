#include "sass/findings.h"

#include <algorithm>

#include "sass/text.h"

namespace opsmith::sass {

Analysis::Analysis(const Listing& listing, const Function& function)
    : function(function),
      code(function.code),
      source_files(listing.source_files),
      facts(listing.metadata.facts(function.arch, function.symbol)),
      graph(build_flow_graph(function)),
      forest(find_loops(function, graph)),
      frame(analyze_frame(function, graph, forest)),
      first_calls(graph.roots.size(), kNone) {
  std::ranges::copy_if(forest.loops, std::back_inserter(hot_loops), &LoopNode::hot);
  for (const auto& [call, callee] : graph.callees) {
    if (first_calls[callee] == kNone || call < first_calls[callee]) first_calls[callee] = call;
  }
}

std::uint64_t Analysis::offset_of(int instruction) const {
  const auto& first = code.front().address;
  const auto& address = code[instruction].address;
  return first && address && *address >= *first ? *address - *first
                                                : std::uint64_t{kInstructionBytes} * instruction;
}

std::optional<SourceLine> Analysis::source_of(int instruction) const {
  constexpr int kDeepestCall = 8;  // recursion has no outermost call
  const Instruction* best = &code[instruction];
  for (int depth = 0; depth < kDeepestCall; ++depth) {
    instruction = first_calls[graph.root_of(instruction)];
    if (instruction == kNone) break;
    if (code[instruction].source_owner < best->source_owner) best = &code[instruction];
  }
  if (best->source_owner == SourceOwner::kUnknown) return std::nullopt;
  return SourceLine{source_files[best->source_file], best->source_line};
}

std::vector<int> Analysis::body(const LoopNode& loop) const {
  std::vector<int> instructions;
  for (const int block : loop.blocks) {
    for (int i = graph.blocks[block].begin; i < graph.blocks[block].end; ++i) {
      if (!code[i].never_runs()) instructions.push_back(i);
    }
  }
  return instructions;
}

std::vector<int> Analysis::unguarded_body(const LoopNode& loop) const {
  std::vector<int> instructions = body(loop);
  std::erase_if(instructions, [&](int i) { return forest.guarded[graph.block_of[i]]; });
  return instructions;
}

Finding& add_finding(const Analysis& analysis, KernelReport& report, std::string_view kind,
                     std::vector<int> instructions) {
  const auto depth = [&](int i) { return analysis.forest.depth_of(analysis.graph.block_of[i]); };
  const auto is_inner = [&](int i) { return analysis.forest.in_inner_loop(analysis.graph.block_of[i]); };
  std::ranges::sort(instructions, {}, [&](int i) { return std::tuple(!is_inner(i), -depth(i), i); });
  Finding finding{.kind = std::string(kind),
                  .loop_depth = depth(instructions.front()),
                  .in_inner_loop = is_inner(instructions.front())};
  for (const int i : instructions) {
    const Instruction& at = analysis.code[i];
    finding.instructions.push_back(
        {analysis.offset_of(i), at.listing_line, at.text, depth(i), analysis.source_of(i)});
  }
  return report.findings.emplace_back(std::move(finding));
}

std::string placement(const Finding& finding) {
  if (finding.loop_depth == 0) return "outside any loop";
  const auto deepest = std::ranges::count(finding.instructions, finding.loop_depth, &Site::loop_depth);
  return concat(deepest == std::ssize(finding.instructions) ? "" : concat("with ", deepest, " "),
                finding.in_inner_loop ? "in the inner loop" : "in an outer loop", " (depth ",
                finding.loop_depth, ")");
}

std::vector<std::string> finding_kinds() {
  const auto kinds = {kDeadLocalStore, kLocalArray,   kRegisterSpill,   kNarrowGlobalAccess, kGenericLoad,
                      kFloat64,        kSlowDivision, kSerializedWgmma, kIgnoredSetmaxnreg,  kSlowMatrixPath};
  return {kinds.begin(), kinds.end()};
}

}  // namespace opsmith::sass
