#pragma once

#include <deque>
#include <span>

#include "measure/memory.h"
#include "measure/timer.h"
#include "opsmith/decision.h"
#include "tune/scratch.h"

namespace opsmith::tune {

/// The tuning harness checks and times one problem's plans. It owns every tensor that they touch.
class Harness {
 public:
  /// Runs `baseline` once, for the outputs that other plans must match. Only the index tensors of `original`
  /// are read, and it may be null.
  Harness(const Context& context, const Decision& baseline, const Call* original);

  /// Roughly what that run took.
  double baseline_seconds() const { return baseline_seconds_; }
  /// Runs a plan on poisoned outputs and workspace, and returns roughly what that took. Throws an Error that
  /// says what is wrong, if anything is.
  double check(const Decision& decision);
  /// That many calls of a plan, on tensors that rotate through more than twice the L2 cache.
  measure::Replay replay(const std::shared_ptr<const Decision>& decision, int calls);
  /// Each replay's median seconds a call. Every sample starts with a cold L2 cache.
  std::vector<double> medians(std::span<const measure::Replay* const> replays, int rounds);

 private:
  Context with_workspace_for(const Decision& decision);
  double run_once(const Decision& decision, const ScratchCall& scratch);
  void add_sets(int wanted);

  Context context_;
  const Problem& problem_;
  measure::Timer timer_;
  Tensor flush_buffer_;
  ScratchCall pristine_;
  ScratchCall reference_;
  std::deque<ScratchCall> sets_;
  Tensor workspace_;
  measure::Tolerance tolerances_[kMaxParameters];
  double baseline_seconds_ = 0;
};

}  // namespace opsmith::tune
