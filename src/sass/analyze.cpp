#include <cxxabi.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <stdexcept>

#include "opsmith/sass.h"
#include "sass/findings.h"
#include "sass/occupancy.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

void validate(const Options& options) {
  if (!options.arch.empty() && compute_capability(options.arch) == 0) {
    throw std::invalid_argument(concat("arch is \"", options.arch, "\"; expected a name such as sm_90a"));
  }
  if (const int threads = options.threads_per_block.value_or(1); threads < 1 || threads > 1024) {
    throw std::invalid_argument(concat("threads is ", threads, "; expected 1 to 1024"));
  }
  if (const int bytes = options.dynamic_shared_bytes.value_or(0); bytes < 0) {
    throw std::invalid_argument(concat("dynamic_shared is ", bytes, "; expected a number of bytes"));
  }
}

// The runtime's demangler refuses symbols over 1024 characters, as CUTLASS's are. Their qualified name
// can still be read off the front.
std::string qualified_name(std::string_view symbol) {
  consume(symbol, "_Z");
  const bool nested = consume(symbol, "N");
  std::string name;
  while (name.empty() || nested) {
    const std::string_view digits = take_while(symbol, is_digit);
    const size_t length = parse_unsigned(digits, 10).value_or(0);
    if (length == 0 || length > symbol.size() - digits.size()) break;
    const std::string_view part = symbol.substr(digits.size(), length);
    name.append(name.empty() ? "" : "::")
        .append(part.starts_with("_GLOBAL__N") ? "(anonymous namespace)" : part);
    symbol.remove_prefix(digits.size() + length);
  }
  return name.empty() ? name : name + (symbol.starts_with('I') ? "<...>(...)" : "(...)");
}

// Returns the C++ name of a mangled symbol, and any other symbol unchanged.
std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z") || !std::ranges::all_of(symbol, is_symbol_char)) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> full(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), &std::free);
  if (full) return full.get();
  const std::string name = qualified_name(symbol);
  return name.empty() ? symbol : name;
}

InstructionMix mix_of(const Analysis& analysis, const std::vector<int>& instructions) {
  std::map<std::string, int> counts;
  for (const int i : instructions) {
    const Instruction& each = analysis.code[i];
    const bool sized = each.is({"LD", "LDG", "LDL", "LDS", "LDGSTS", "ST", "STG", "STL", "STS"});
    if (!each.is({"NOP"}))
      ++counts[sized ? each.opcode + "." + std::to_string(each.access_bytes() * 8) : each.opcode];
  }
  InstructionMix mix(counts.begin(), counts.end());
  std::ranges::stable_sort(mix, std::greater(), &InstructionMix::value_type::second);
  return mix;
}

std::vector<Loop> describe_loops(const Analysis& analysis) {
  const auto& nodes = analysis.forest.loops;
  const auto start = [&](int index) { return analysis.graph.blocks[nodes[index].header].begin; };
  std::vector<int> by_start(nodes.size());
  std::iota(by_start.begin(), by_start.end(), 0);
  std::ranges::sort(by_start, std::greater(), start);
  std::vector<std::vector<int>> children(nodes.size());
  std::vector<int> pending;
  for (const int index : by_start)
    (nodes[index].parent == kNone ? pending : children[nodes[index].parent]).push_back(index);

  std::vector<Loop> loops;
  while (!pending.empty()) {
    const int index = pending.back();
    pending.pop_back();
    pending.insert(pending.end(), children[index].begin(), children[index].end());
    const LoopNode& node = nodes[index];
    if (node.incidental) continue;
    // The back edge has the source line of the `for`.
    const int branch = analysis.graph.blocks[node.latches.back()].end - 1;
    loops.push_back({analysis.offset_of(start(index)), node.depth, node.size, node.innermost, node.hot,
                     analysis.source_of(branch),
                     node.innermost ? mix_of(analysis, analysis.body(node)) : InstructionMix()});
  }
  return loops;
}

// Each GPU generation keeps its global-memory descriptor at a different offset in the constant bank.
std::string guess_arch(const std::vector<Instruction>& code) {
  if (std::ranges::any_of(code, &Instruction::is_warpgroup_mma)) return "sm_90a";
  for (const Instruction& each : code) {
    if (!each.is({"ULDC", "LDC"}) || !each.has("64")) continue;
    if (each.text.ends_with("c[0x0][0x118]")) return "sm_80";
    if (each.text.ends_with("c[0x0][0x208]")) return "sm_90";
  }
  return "";
}

int registers_written(const std::vector<Instruction>& code) {
  int count = 0;
  for (const Instruction& each : code) {
    const RegisterRange written = each.written();
    if (written.first < kFirstUniformRegister) count = std::max(count, written.first + written.count);
  }
  return count;
}

void describe_resources(const Analysis& analysis, const Options& options, KernelReport& report) {
  const FunctionFacts& facts = analysis.facts;
  report.arch = analysis.function.arch.empty() ? options.arch : analysis.function.arch;
  if (report.arch.empty()) {
    report.arch = guess_arch(analysis.code);
    report.notes.push_back(
        concat("The listing names no architecture",
               report.arch.empty() ? "." : concat("; its instructions suggest ", report.arch, ".")));
  }
  report.registers_estimated = !facts.registers;
  report.registers = facts.registers ? *facts.registers : registers_written(analysis.code);
  report.stack_bytes = std::max(facts.stack_bytes.value_or(0), analysis.frame.bytes);
  report.static_shared_bytes = facts.shared_bytes;
  if (facts.shared_section_bytes && !facts.shared_bytes) {
    const bool holds_reserve =
        compute_capability(report.arch) >= 90 && *facts.shared_section_bytes >= kReservedSharedBytes;
    report.static_shared_bytes = *facts.shared_section_bytes - (holds_reserve ? kReservedSharedBytes : 0);
  }
  report.dynamic_shared_bytes = options.dynamic_shared_bytes;
  report.occupancy = theoretical_occupancy(
      report, options.threads_per_block ? options.threads_per_block : facts.block_threads);

  const bool uses_shared = std::ranges::any_of(analysis.code, [](const Instruction& each) {
    return each.is({"LDS", "STS", "LDSM", "LDGSTS", "UTMALDG"}) || each.is_warpgroup_mma();
  });
  if (uses_shared && report.static_shared_bytes.value_or(0) == 0 && !report.dynamic_shared_bytes &&
      report.occupancy) {
    report.notes.emplace_back(
        "The kernel uses shared memory of a size that its code doesn't state, so occupancy may be lower.");
  }
}

void note_gaps(const Analysis& analysis, bool has_ptx, KernelReport& report) {
  constexpr size_t kMostNamed = 8;
  std::set<std::string_view> unknown;
  for (const Instruction& each : analysis.code) {
    if (unknown.size() < kMostNamed && !is_known_opcode(each.opcode)) unknown.insert(each.opcode);
  }
  if (!unknown.empty()) {
    std::string note = "Unknown opcodes are counted but not interpreted:";
    for (const std::string_view opcode : unknown) note.append(" ").append(opcode);
    report.notes.push_back(note + ".");
  }
  if (const int branches = analysis.graph.unresolved_branches; branches > 0) {
    report.notes.push_back(concat(counted(branches, "branch target"),
                                  " could not be placed, so loops may be missing. "
                                  "Paste the listing with its addresses, or through to its last BRA."));
  }
  const auto any = [&](std::string_view opcode) {
    return std::ranges::find(analysis.code, opcode, &Instruction::opcode) != analysis.code.end();
  };
  if (!has_ptx && any("HGMMA") && !any("USETMAXREG")) {
    report.notes.emplace_back(
        "The kernel doesn't reallocate registers. Compile with -lineinfo to see whether a setmaxnreg was "
        "ignored.");
  }
}

KernelReport report_on(const Listing& listing, const Function& function, const Options& options) {
  const Analysis analysis(listing, function);
  KernelReport report;
  report.symbol = function.symbol;
  report.name = function.symbol.empty() ? "(unnamed)" : demangle(function.symbol);
  std::vector<int> everything(function.code.size());
  std::iota(everything.begin(), everything.end(), 0);
  report.mix = mix_of(analysis, everything);
  for (const auto& entry : report.mix) report.instructions += entry.second;
  report.loops = describe_loops(analysis);
  describe_resources(analysis, options, report);
  note_gaps(analysis, listing.metadata.has_ptx(), report);
  for (const auto check : {check_local_memory, check_serialized_wgmma, check_setmaxnreg, check_matrix_path,
                           check_narrow_accesses, check_generic_loads, check_float64, check_divisions}) {
    check(analysis, report);
  }
  return report;
}

}  // namespace

std::vector<KernelReport> analyze(std::string_view listing, const Options& options) {
  validate(options);
  Listing parsed = parse_listing(listing);
  for_each_line(options.ptx, [&](std::string_view line) { parsed.metadata.read_ptx(line); });
  for_each_line(options.compiler_log,
                [&](std::string_view line) { parsed.metadata.read_compiler_log(trim(line)); });
  std::vector<KernelReport> reports;
  reports.reserve(parsed.functions.size());
  for (const Function& function : parsed.functions) reports.push_back(report_on(parsed, function, options));
  return reports;
}

}  // namespace opsmith::sass
