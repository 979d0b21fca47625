// This API diagnoses GPU machine code (SASS) from its listing. It needs no GPU and no NVIDIA tool.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace opsmith::sass {

struct SourceLine {
  std::string file;
  int line = 0;
};

/// An instruction that a finding points at.
struct Site {
  std::uint64_t offset = 0;  ///< Bytes from the kernel's first instruction.
  int listing_line = 0;
  std::string text;
  int loop_depth = 0;
  std::optional<SourceLine> source;
};

struct Finding {
  std::string kind;     ///< One of finding_kinds().
  bool certain = true;  ///< False when the summary says "possibly".
  std::string summary;
  std::string cause;
  std::string remedy;
  int loop_depth = 0;  ///< The loop depth of the deepest instruction.
  bool in_inner_loop = false;
  std::vector<Site> instructions;  ///< The most deeply nested come first.
};

/// Opcodes and their counts, most frequent first. Memory opcodes keep their width, as in "LDG.128".
using InstructionMix = std::vector<std::pair<std::string, int>>;

struct Loop {
  std::uint64_t offset = 0;  ///< The offset of the loop's first instruction.
  int depth = 0;             ///< 1 for an outermost loop.
  int instructions = 0;      ///< The count includes nested loops.
  bool innermost = false;
  bool hot = false;  ///< An innermost loop where the kernel probably spends its time.
  std::optional<SourceLine> source;
  InstructionMix mix;  ///< Only innermost loops have a mix.
};

struct Occupancy {
  int threads_per_block = 0;
  bool threads_assumed = false;  ///< Neither the kernel nor the caller gave a block size.
  int blocks_per_sm = 0;
  int warps_per_sm = 0;
  int max_warps_per_sm = 0;
  std::vector<std::string> limited_by;  ///< Each is "registers", "shared memory", "warps" or "blocks".
};

struct KernelReport {
  std::string name;  ///< The demangled name.
  std::string symbol;
  std::string arch;  ///< Such as "sm_90a"; empty when unknown.
  int instructions = 0;
  int registers = 0;
  bool registers_estimated = false;  ///< The count comes from the instructions, so it is a lower bound.
  std::optional<int> static_shared_bytes;
  std::optional<int> dynamic_shared_bytes;
  int stack_bytes = 0;
  std::optional<Occupancy> occupancy;
  InstructionMix mix;
  std::vector<Loop> loops;  ///< A loop precedes its nested loops. Barrier polls are left out.
  std::vector<Finding> findings;
  std::vector<std::string> notes;  ///< What the analysis assumed or could not know.
};

/// These optional facts add to what a listing says.
struct Options {
  std::string arch;  ///< Used when the listing names none.
  std::optional<int> threads_per_block;
  std::optional<int> dynamic_shared_bytes;
  std::string ptx;           ///< The kernels' PTX, which shows what the assembler dropped.
  std::string compiler_log;  ///< The output of `ptxas -v`.
};

/// Reports on each function in a listing from cuobjdump, nvdisasm or a profiler, in time linear in its size.
/// Throws std::invalid_argument, naming the line, for text that is not SASS.
std::vector<KernelReport> analyze(std::string_view listing, const Options& options = {});

std::vector<std::string> finding_kinds();

}  // namespace opsmith::sass
