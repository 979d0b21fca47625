#pragma once

#include <memory>
#include <string>
#include <vector>

#include "opsmith/kernel.h"

namespace opsmith {

/// A kernel in one configuration.
struct Candidate {
  const Kernel* kernel = nullptr;
  Config config;
  double estimated_seconds = Offers::kNoEstimate;
  Cost cost;  ///< behind the estimate, if the kernel gave one
  /// A vendor's estimates are scaled down so that it wins close cases. Beside another operator's, they count
  /// as no less than this.
  double least_seconds = 0;

  /// "name" or "name:configuration", which `kernel=` takes to force exactly this candidate.
  std::string selector() const;
};

struct Decline {
  const Kernel* kernel;
  std::string reason;
};

/// Every kernel's answer to a Problem.
struct Candidates {
  std::vector<Candidate> accepted;  ///< most promising first
  std::vector<Decline> declines;
};

/// A Plan, with what it stated and why it was chosen.
struct Decision {
  explicit Decision(const Problem& problem) : problem(problem) {}

  /// Runs the plan, with workspace from the context's allocator. The call must hold every output.
  void run(const Context& context, const Call& call) const;
  /// The same, in the workspace that the context already holds.
  void run_in_workspace(const Context& context, const Call& call) const;

  Problem problem;
  Candidate candidate;  ///< has no kernel if the outputs are empty, and nothing need run
  std::unique_ptr<const Plan> plan;
  std::string why;
  std::string label;  ///< the operator and the candidate, as a profiler shows them
  int64_t workspace_bytes = 0;
  bool deterministic = true;
  bool tensor_cores = false;
  std::vector<std::string> notes;
  std::vector<std::shared_ptr<const Decision>> children;
};

}  // namespace opsmith
