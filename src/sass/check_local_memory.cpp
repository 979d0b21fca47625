// Sorts a kernel's local-memory traffic into dead stores, indexed arrays and spills.
#include <algorithm>
#include <bitset>
#include <set>

#include "sass/findings.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

using Role = FrameAccess::Role;

/// Each bit stands for one byte, or for a group of bytes if the frame is larger than the set.
using ByteSet = std::bitset<4096>;

class FrameBytes {
 public:
  explicit FrameBytes(const Frame& frame)
      : origin_(frame.extent.begin), group_((frame.extent.end - origin_ - 1) / kBits + 1) {
    for (const FrameAccess& access : frame.accesses) {
      if (access.spill && access.fixed()) spill_slots_ |= covered(access.possible);
    }
  }

  /// Returns the groups that an extent of `access` overlaps. An indexed access never reaches a spill slot.
  ByteSet touched(const FrameAccess& access, const Extent& extent) const {
    const ByteSet bytes =
        range((extent.begin - origin_) / group_, (extent.end - origin_ + group_ - 1) / group_);
    const bool indexed = access.address.in_frame && !access.fixed() && !access.spill;
    return indexed && (bytes & ~spill_slots_).any() ? bytes & ~spill_slots_ : bytes;
  }

  /// Returns the groups that lie wholly inside the extent.
  ByteSet covered(const Extent& extent) const {
    return range((extent.begin - origin_ + group_ - 1) / group_, (extent.end - origin_) / group_);
  }

 private:
  static constexpr auto kBits = static_cast<std::int64_t>(ByteSet().size());

  static ByteSet range(std::int64_t begin, std::int64_t end) {
    return end <= begin ? ByteSet() : ~ByteSet() >> (kBits - (end - begin)) << begin;
  }

  std::int64_t origin_;
  std::int64_t group_;
  ByteSet spill_slots_;
};

/// A backward liveness analysis of the stack frame finds dead stores. If it is `proving`, it assumes that
/// each load reads all that it could, and finds the certain ones. Otherwise it assumes each load's likely
/// extent.
class Liveness {
 public:
  Liveness(const Analysis& analysis, const FrameBytes& bytes, bool proving)
      : code_(analysis.code),
        graph_(analysis.graph),
        frame_(analysis.frame),
        bytes_(bytes),
        proving_(proving),
        accesses_of_(graph_.blocks.size()),
        live_in_(graph_.blocks.size()) {
    for (int index = static_cast<int>(frame_.accesses.size()) - 1; index >= 0; --index) {
      const FrameAccess& access = frame_.accesses[index];
      accesses_of_[graph_.block_of[access.instruction]].push_back(index);
      if (reads(access)) read_anywhere_ |= bytes_of(access);
    }
    // With edges missing, neither the order of accesses nor their addresses can be trusted.
    edges_missing_ = graph_.unresolved_branches > 0 || graph_.has_indirect_branch;
    if (edges_missing_ && proving && read_anywhere_.any()) read_anywhere_.set();
  }

  /// Returns, for each access, whether it is a store that nothing reads.
  std::vector<bool> unread_stores() {
    std::vector<bool> unread(frame_.accesses.size());
    std::set<int, std::greater<>> pending;  // ranks
    for (int rank = 0; rank < std::ssize(graph_.order); ++rank) pending.insert(rank);
    while (!pending.empty()) {
      const int block = graph_.order[pending.extract(pending.begin()).value()];
      const ByteSet live = walk_backwards(block, unread);
      if (live == live_in_[block]) continue;
      live_in_[block] = live;
      for (const int from : graph_.blocks[block].predecessors) pending.insert(graph_.blocks[from].rank);
    }
    return unread;
  }

 private:
  bool reads(const FrameAccess& access) const {
    return access.role != Role::kStore && !code_[access.instruction].is({"ST"});
  }

  // A load from an unknown address could read any byte, but no byte counts as likely.
  ByteSet bytes_of(const FrameAccess& access) const {
    if (!proving_ && access.role != Role::kOpaque && !access.address.in_frame) return {};
    return bytes_.touched(access, proving_ ? access.possible : access.likely);
  }

  ByteSet walk_backwards(int index, std::vector<bool>& unread) const {
    const Block& block = graph_.blocks[index];
    ByteSet live;
    for (const int to : block.successors) live |= live_in_[to];
    // An excerpt may end before an exit, and the code after it may read anything.
    if (proving_ && block.leaves_listing && block.end == std::ssize(code_)) live.set();
    for (const int position : accesses_of_[index]) {
      const FrameAccess& access = frame_.accesses[position];
      if (reads(access)) live |= bytes_of(access);
      if (access.role != Role::kStore) continue;
      unread[position] = (bytes_of(access) & (edges_missing_ ? live | read_anywhere_ : live)).none();
      if (access.fixed() && !code_[access.instruction].predicated()) live &= ~bytes_.covered(access.possible);
    }
    return live;
  }

  const std::vector<Instruction>& code_;
  const FlowGraph& graph_;
  const Frame& frame_;
  const FrameBytes& bytes_;
  bool proving_;
  bool edges_missing_ = false;
  std::vector<std::vector<int>> accesses_of_;  // last first
  std::vector<ByteSet> live_in_;
  ByteSet read_anywhere_;
};

/// Both lists hold indices into `frame.accesses`.
struct DeadStores {
  std::vector<int> certain;
  std::vector<int> possible;
};

DeadStores find_dead_stores(const Analysis& analysis, const FrameBytes& bytes) {
  const std::vector<bool> proven = Liveness(analysis, bytes, true).unread_stores();
  const std::vector<bool> likely = Liveness(analysis, bytes, false).unread_stores();
  // A subroutine stores through its caller's pointers, of which nothing is known here.
  const int end_of_kernel = analysis.graph.end_of_root(0);
  DeadStores dead;
  for (int index = 0; index < std::ssize(analysis.frame.accesses); ++index) {
    const int instruction = analysis.frame.accesses[index].instruction;
    if (analysis.code[instruction].marked_spill || instruction >= end_of_kernel) continue;
    if (proven[index] || likely[index]) (proven[index] ? dead.certain : dead.possible).push_back(index);
  }
  return dead;
}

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

  Finding& finding = add_finding(analysis, report, kDeadLocalStore, instructions);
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
}

void report_array(const Analysis& analysis, const std::vector<int>& instructions, bool indexed,
                  KernelReport& report) {
  if (instructions.empty()) return;
  Finding& finding = add_finding(analysis, report, kLocalArray, instructions);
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
}

void report_spills(const Analysis& analysis, const std::vector<int>& instructions, bool certain,
                   KernelReport& report) {
  if (instructions.empty()) return;
  const auto stores =
      std::ranges::count_if(instructions, [&](int i) { return analysis.code[i].is({"STL"}); });
  Finding& finding = add_finding(analysis, report, kRegisterSpill, instructions);
  finding.certain = certain;
  finding.summary = concat(
      "registers ", certain ? "" : "possibly ", "spill to local memory: ", counted(stores, "store"), " and ",
      counted(instructions.size() - stores, "load"), " at fixed offsets, ", placement(finding));
  finding.cause = concat("More values are live at once than fit in the kernel's ", report.registers,
                         " registers.", certain ? "" : " A volatile local variable looks the same.");
  finding.remedy =
      "Allow more registers (relax __launch_bounds__ or -maxrregcount, or use fewer threads a block), or "
      "keep fewer values live: a smaller tile for each thread, less unrolling, or recomputing addresses.";
}

}  // namespace

void check_local_memory(const Analysis& analysis, KernelReport& report) {
  const auto& accesses = analysis.frame.accesses;
  if (accesses.empty()) return;
  const FrameBytes bytes(analysis.frame);
  const DeadStores dead = find_dead_stores(analysis, bytes);
  report_dead_stores(analysis, dead.certain, true, report);
  report_dead_stores(analysis, dead.possible, false, report);

  std::vector<bool> settled(accesses.size());
  for (const int index : dead.certain) settled[index] = true;
  for (const int index : dead.possible) settled[index] = true;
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
        "A sine, cosine or tangent uses the stack frame for huge arguments; that path is not counted.");
  }
}

}  // namespace opsmith::sass
