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
      frame(analyze_frame(function, graph, forest)) {}

std::uint64_t Analysis::offset_of(int instruction) const {
  const auto& first = code.front().address;
  const auto& address = code[instruction].address;
  return first && address && *address >= *first ? *address - *first
                                                : std::uint64_t{kInstructionBytes} * instruction;
}

std::optional<SourceLine> Analysis::source_of(int instruction) const {
  const Instruction& at = code[instruction];
  if (at.source_file == kNone || at.source_line == 0) return std::nullopt;
  return SourceLine{source_files[at.source_file], at.source_line};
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

Finding Analysis::finding(std::string_view kind, std::vector<int> instructions) const {
  std::ranges::sort(instructions, {}, [&](int i) {
    const int block = graph.block_of[i];
    return std::tuple(!forest.in_inner_loop(block), -forest.depth_of(block), i);
  });
  Finding found;
  found.kind = kind;
  for (const int i : instructions) {
    const int depth = forest.depth_of(graph.block_of[i]);
    found.instructions.push_back({offset_of(i), code[i].listing_line, code[i].text, depth, source_of(i)});
  }
  if (!instructions.empty()) {
    found.loop_depth = found.instructions.front().loop_depth;
    found.in_inner_loop = forest.in_inner_loop(graph.block_of[instructions.front()]);
  }
  return found;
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
