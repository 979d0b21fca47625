// Sorts a kernel's local-memory traffic into dead stores, indexed arrays and spills.
#include <algorithm>

#include "sass/findings.h"
#include "sass/frame_bytes.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

using Role = FrameAccess::Role;

constexpr std::string_view kIndexedCause =
    "Most likely a run-time index, such as a loop counter, into a fragment or array. Registers can't be "
    "indexed, so the fragment was given a place in local memory. The compiler then forwarded each stored "
    "value to its uses in registers, which removed the loads. The stores survive optimisation because "
    "dead-store elimination must prove that nothing reads the address, and it gives up on an address that "
    "varies at run time. A volatile array has the same effect.";
constexpr std::string_view kPinnedCause =
    "An array or struct lives in local memory, most likely because of a run-time index elsewhere, a volatile "
    "qualifier or an address that was taken. The stores survive optimisation because the compiler tracks the "
    "object as a whole and can't prove that these parts of it go unread.";
constexpr std::string_view kConstantIndexRemedy =
    "Make every index into the fragment a compile-time constant. C++: put `#pragma unroll` on the loop that "
    "indexes it (its bounds must be constants), or use cute::for_each over make_int_sequence. CuTe DSL: loop "
    "with cutlass.range_constexpr(n) or cutlass.range(n, unroll_full=True). To keep the loop rolled, declare "
    "a fragment for a single step inside it.";

void report_dead_stores(const Analysis& analysis, const std::vector<int>& stores, bool certain,
                        KernelReport& report) {
  std::vector<int> instructions;
  bool indexed = false;
  for (const int index : stores) {
    const FrameAccess& access = analysis.frame.accesses[index];
    if (analysis.forest.slow_path[access.instruction]) continue;
    instructions.push_back(access.instruction);
    indexed |= !access.fixed();
  }
  if (instructions.empty()) return;
  // Without its branches, a pointer that a loop advances looks like a constant.
  indexed |= analysis.graph.unresolved_branches > 0;
  const int bytes = analysis.code[instructions[0]].access_bytes();
  const bool one_width =
      std::ranges::all_of(instructions, [&](int i) { return analysis.code[i].access_bytes() == bytes; });

  Finding finding = analysis.finding(kDeadLocalStore, instructions);
  finding.certain = certain;
  const std::string noun =
      concat(certain ? "" : "possibly ", "dead ", one_width ? concat(bytes, "-byte ") : "", "store");
  finding.summary = concat(
      counted(instructions.size(), noun), " to ",
      report.stack_bytes > 0 ? concat("the ", report.stack_bytes, "-byte stack frame") : "local memory", " ",
      placement(finding), ": ",
      certain ? "nothing loads the data back"
              : "only a load that could not be resolved, or is not in the listing, might read the data");
  finding.cause = indexed ? kIndexedCause : kPinnedCause;
  finding.remedy =
      concat(indexed ? "" : "Remove the stores, or the volatile or pointer that pins the object. ",
             kConstantIndexRemedy);
  report.findings.push_back(std::move(finding));
}

void report_array(const Analysis& analysis, const std::vector<int>& instructions, bool indexed,
                  KernelReport& report) {
  if (instructions.empty()) return;
  Finding finding = analysis.finding(kLocalArray, instructions);
  finding.summary = concat("an array lives in local memory: ", counted(instructions.size(), "access"), " ",
                           placement(finding));
  if (indexed) {
    finding.cause =
        "Dynamic indexing: the array's address is computed at run time, and registers can't be indexed. This "
        "is not a spill, so a higher register limit won't help.";
    finding.remedy = concat(kConstantIndexRemedy,
                            " If the index comes from data, select with compares in an unrolled loop, or "
                            "move the array to shared memory.");
  } else {
    finding.cause = "The array's address is passed to a function that was not inlined. This is not a spill.";
    finding.remedy = "Mark the function __forceinline__, or pass the elements by value.";
  }
  report.findings.push_back(std::move(finding));
}

void report_spills(const Analysis& analysis, const std::vector<int>& instructions, bool certain,
                   KernelReport& report) {
  if (instructions.empty()) return;
  const auto stores =
      std::ranges::count_if(instructions, [&](int i) { return analysis.code[i].is({"STL"}); });
  Finding finding = analysis.finding(kRegisterSpill, instructions);
  finding.certain = certain;
  finding.summary = concat(
      "registers ", certain ? "" : "possibly ", "spill to local memory: ", counted(stores, "store"), " and ",
      counted(instructions.size() - stores, "load"), " at fixed offsets, ", placement(finding));
  finding.cause = concat("More values are live at once than fit in the kernel's ", report.registers,
                         " registers.", certain ? "" : " A volatile local variable looks the same.");
  finding.remedy =
      "Allow more registers (relax __launch_bounds__ or -maxrregcount, or use fewer threads a block), or "
      "keep fewer values live: a smaller tile for each thread, less unrolling, or recomputing addresses.";
  report.findings.push_back(std::move(finding));
}

}  // namespace

void check_local_memory(const Analysis& analysis, KernelReport& report) {
  const auto& accesses = analysis.frame.accesses;
  if (accesses.empty()) return;
  const DeadStores dead = find_dead_stores(analysis.function, analysis.graph, analysis.frame);
  report_dead_stores(analysis, dead.certain, true, report);
  report_dead_stores(analysis, dead.possible, false, report);

  std::vector<bool> settled(accesses.size());
  for (const int index : dead.certain) settled[index] = true;
  for (const int index : dead.possible) settled[index] = true;
  const FrameBytes bytes(analysis.frame);
  ByteSet array_bytes;
  ByteSet loaded_bytes;
  bool has_slow_path = false;
  bool calls_own_subroutine = false;
  for (size_t index = 0; index < accesses.size(); ++index) {
    const FrameAccess& access = accesses[index];
    has_slow_path |= analysis.forest.slow_path[access.instruction];
    calls_own_subroutine |= analysis.graph.callees.contains(access.instruction);
    settled[index] =
        settled[index] || access.role == Role::kOpaque || analysis.forest.slow_path[access.instruction];
    if (settled[index]) continue;
    if (!access.fixed() && !access.spill) array_bytes |= bytes.touched(access, access.likely);
    if (access.role == Role::kLoad) loaded_bytes |= bytes.touched(access, access.likely);
  }

  std::vector<int> array;
  std::vector<int> spills;
  bool spills_certain = false;
  for (size_t index = 0; index < accesses.size(); ++index) {
    const FrameAccess& access = accesses[index];
    if (settled[index]) continue;
    const ByteSet touched = bytes.touched(access, access.likely);
    const bool in_array = !access.spill && (touched & array_bytes).any();
    if (!in_array && (access.spill || (touched & loaded_bytes).any())) {
      spills.push_back(access.instruction);
      spills_certain |= access.spill;
    } else if (in_array || calls_own_subroutine) {  // what remains are the arguments of printf
      array.push_back(access.instruction);
    }
  }
  report_array(analysis, array, array_bytes.any(), report);
  report_spills(analysis, spills, spills_certain, report);
  if (has_slow_path) {
    report.notes.emplace_back(
        "sinf, cosf or tanf uses the stack frame for arguments above 105615; that path is not counted.");
  }
}

}  // namespace opsmith::sass
