// Declares the checks, and the analysis of a function that they all read.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "opsmith/sass.h"
#include "sass/frame.h"

namespace opsmith::sass {

inline constexpr std::string_view kDeadLocalStore = "dead-local-store";
inline constexpr std::string_view kLocalArray = "local-array";
inline constexpr std::string_view kRegisterSpill = "register-spill";
inline constexpr std::string_view kNarrowGlobalAccess = "narrow-global-access";
inline constexpr std::string_view kGenericLoad = "generic-load";
inline constexpr std::string_view kFloat64 = "float64-in-loop";
inline constexpr std::string_view kSlowDivision = "slow-division";
inline constexpr std::string_view kSerializedWgmma = "serialized-wgmma";
inline constexpr std::string_view kIgnoredSetmaxnreg = "ignored-setmaxnreg";
inline constexpr std::string_view kSlowMatrixPath = "slow-matrix-path";

struct Analysis {
  Analysis(const Listing& listing, const Function& function);

  const Function& function;
  const std::vector<Instruction>& code;
  const std::vector<std::string>& source_files;
  FunctionFacts facts;
  FlowGraph graph;
  LoopForest forest;
  Frame frame;
  std::vector<LoopNode> hot_loops;
  std::vector<int> first_calls;  ///< For each root of the graph, the first call of it, or kNone.

  std::uint64_t offset_of(int instruction) const;
  /// In a library function that wasn't inlined, this returns the line of the user's call.
  std::optional<SourceLine> source_of(int instruction) const;
  /// Returns the loop's own instructions in execution order.
  std::vector<int> body(const LoopNode& loop) const;
  /// Returns the instructions of `body` that no branch skips.
  std::vector<int> unguarded_body(const LoopNode& loop) const;
};

/// Adds a finding at one or more instructions to the report. The caller writes its text.
Finding& add_finding(const Analysis& analysis, KernelReport& report, std::string_view kind,
                     std::vector<int> instructions);

/// Returns "in the inner loop (depth 2)", "in a loop (depth 1)" or "outside any loop".
std::string placement(const Finding& finding);

// Each check adds its findings and notes to a report whose resources are already filled in.
void check_local_memory(const Analysis& analysis, KernelReport& report);
void check_serialized_wgmma(const Analysis& analysis, KernelReport& report);
void check_setmaxnreg(const Analysis& analysis, KernelReport& report);
void check_matrix_path(const Analysis& analysis, KernelReport& report);
void check_narrow_accesses(const Analysis& analysis, KernelReport& report);
void check_generic_loads(const Analysis& analysis, KernelReport& report);
void check_float64(const Analysis& analysis, KernelReport& report);
void check_divisions(const Analysis& analysis, KernelReport& report);

}  // namespace opsmith::sass
