// Finds global accesses that could be vectorised, and generic loads, in hot loops.
#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <unordered_set>

#include "sass/findings.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr int kWordBytes = 4;
constexpr int kShortestRun = 4;  // neighbours that one vector access would replace
constexpr int kStreamingFlopsPerAccess = 2;

bool is_global_access(const Instruction& instruction) {
  return instruction.is({"LDG", "STG", "LDGSTS"}) && instruction.memory() != nullptr;
}

bool is_atomic(const Instruction& instruction) { return instruction.is({"ATOM", "ATOMG", "RED", "REDG"}); }

// A predicated access handles a boundary, and a volatile or atomic one must keep its width.
bool is_narrow(const Instruction& instruction) {
  return is_global_access(instruction) && !instruction.is({"LDGSTS"}) &&
         instruction.access_bytes() <= kWordBytes && !instruction.predicated() && !instruction.has("STRONG");
}

// Finds narrow accesses that one thread makes to adjacent addresses.
std::vector<int> adjacent_accesses(const Analysis& analysis, const std::vector<int>& body) {
  std::array<int, kRegisterCount> written_at{};
  std::map<std::tuple<std::string_view, int, int, int>, std::map<std::int64_t, int>> by_base;
  for (const int i : body) {
    const Instruction& instruction = analysis.code[i];
    if (const Operand* memory = instruction.memory(); is_narrow(instruction) && memory->reg != kNoRegister) {
      by_base[{instruction.opcode, memory->reg, written_at[memory->reg], instruction.access_bytes()}]
             [memory->value] = i;
    }
    const auto [first, count] = instruction.written();
    std::fill_n(written_at.begin() + first, count, i + 1);
  }
  std::vector<int> found;
  for (const auto& [base, by_offset] : by_base) {
    std::vector<int> run;
    for (const auto& [offset, i] : by_offset) {
      run.push_back(i);
      if (by_offset.contains(offset + std::get<3>(base))) continue;
      if (run.size() >= kShortestRun) found.insert(found.end(), run.begin(), run.end());
      run.clear();
    }
  }
  return found;
}

// Finds the narrow accesses of a memory-bound loop: a copy, a map, or a scan of 8- or 16-bit data.
std::vector<int> streaming_accesses(const Analysis& analysis, const std::vector<int>& body) {
  std::vector<int> narrow;
  int flops = 0;
  for (const int i : body) {
    const Instruction& instruction = analysis.code[i];
    if (instruction.is({"MUFU", "SHFL", "LDS", "LDL", "STL"}) || instruction.is_tensor_core()) return {};
    if (is_atomic(instruction)) return {};  // it, and not the loads, sets the loop's pace
    if (is_narrow(instruction)) narrow.push_back(i);
    flops += instruction.is_float32_arithmetic() || instruction.is_float64_arithmetic() ? 1 : 0;
  }
  const auto any = [&](auto matches) {
    return std::ranges::any_of(narrow, [&](int i) { return matches(analysis.code[i]); });
  };
  const bool loads = any([](const Instruction& each) { return each.is({"LDG"}); });
  const bool stores = any([](const Instruction& each) { return each.is({"STG"}); });
  const bool whole_words = any([](const Instruction& each) { return each.access_bytes() == kWordBytes; });
  const bool streams =
      loads && (stores || !whole_words) && flops <= kStreamingFlopsPerAccess * std::ssize(narrow);
  return streams ? narrow : std::vector<int>();
}

// Libraries write flags and emulated atomics in generic PTX, which the user can't change and which waits on
// L2 anyway. An emulated atomic loads the old value, and then loops on a compare-and-swap of that address.
bool synchronises(const std::vector<Instruction>& code, int load) {
  constexpr int kLookAhead = 48;
  const Operand* address = code[load].memory();
  if (code[load].has("STRONG")) return true;
  for (int i = load + 1; address != nullptr && i < std::min<int>(load + kLookAhead, std::ssize(code)); ++i) {
    const Operand* other = code[i].memory();
    if (is_atomic(code[i]) && code[i].has("CAS") && other != nullptr && other->reg == address->reg)
      return true;
  }
  return false;
}

}  // namespace

void check_narrow_accesses(const Analysis& analysis, KernelReport& report) {
  const auto is_vectorised = [&](const LoopNode& loop) {
    return std::ranges::any_of(analysis.body(loop), [&](int i) {
      return is_global_access(analysis.code[i]) && analysis.code[i].access_bytes() > kWordBytes;
    });
  };
  const bool has_vector_loop = std::ranges::any_of(analysis.forest.loops, is_vectorised);
  std::vector<int> narrow;
  bool adjacent = false;
  for (const LoopNode& loop : analysis.hot_loops) {
    // Beside a loop with vector accesses, a scalar loop takes the remainder or the unaligned case.
    if (has_vector_loop && !is_vectorised(loop)) continue;
    const std::vector<int> body = analysis.unguarded_body(loop);
    std::vector<int> found = adjacent_accesses(analysis, body);
    adjacent |= !found.empty();
    if (found.empty() && !has_vector_loop) found = streaming_accesses(analysis, body);
    narrow.insert(narrow.end(), found.begin(), found.end());
  }
  if (narrow.empty()) return;
  int widest = 0;
  for (const int i : narrow) widest = std::max(widest, analysis.code[i].access_bytes());
  Finding& finding = add_finding(analysis, report, kNarrowGlobalAccess, narrow);
  finding.summary = concat(counted(narrow.size(), "global access"), " of at most ", counted(widest, "byte"),
                           " ", placement(finding), "; one instruction can move 16");
  finding.cause = adjacent ? "A thread accesses neighbouring elements one by one. The compiler can't merge "
                             "them, since it doesn't know that the pointer is aligned."
                           : "The loop does little but move data, one element a thread at a time, which "
                             "keeps few bytes in flight.";
  finding.remedy =
      "Move 16 bytes a thread through an aligned vector type (float4, uint4, or a 128-bit copy atom; in CuTe "
      "DSL give the tensor assumed_align=16), and leave the remainder to a scalar loop.";
}

void check_generic_loads(const Analysis& analysis, KernelReport& report) {
  std::unordered_set<int> into_frame;
  for (const FrameAccess& access : analysis.frame.accesses) {
    if (access.role == FrameAccess::Role::kGeneric) into_frame.insert(access.instruction);
  }
  std::vector<int> loads;
  for (const LoopNode& loop : analysis.hot_loops) {
    for (const int i : analysis.unguarded_body(loop)) {
      if (analysis.code[i].is({"LD"}) && !into_frame.contains(i) && !synchronises(analysis.code, i))
        loads.push_back(i);
    }
  }
  if (loads.empty()) return;
  Finding& finding = add_finding(analysis, report, kGenericLoad, loads);
  finding.summary =
      concat(counted(loads.size(), "generic load"), " (LD, not LDG or LDS) ", placement(finding));
  finding.cause =
      "The compiler can't tell whether the pointer is global or shared: it was loaded from memory, chosen at "
      "run time, or passed through an integer. Each load needs a 64-bit address and resolves its space as it "
      "runs.";
  finding.remedy =
      "Derive the pointer from a kernel parameter or a __shared__ array by pointer arithmetic alone, or "
      "state its space: __builtin_assume(__isGlobal(p)), __ldg(p), or cute::make_smem_ptr.";
}

}  // namespace opsmith::sass
