// The entries that a plan's main part leaves. They are summed first, with the bias, and the main part adds
// those sums to its own.
#pragma once

#include <optional>

#include "fine.h"

namespace opsmith::sparse {

class Remainder {
 public:
  /// What so many entries add to a plan's time. Empty if no pass can take them.
  static std::optional<double> seconds(const Problem& problem, int64_t entries);

  Remainder(const Problem& problem, Planner& planner, int64_t entries, FinePass::Select select,
            const Config& settings);

  /// What the main part has to do.
  const Gemm& after() const { return after_; }

  void prepare(const Context& context, const Call& call) const;
  /// Queues its work, and binds `after()`.
  GemmCall run(const Context& context, const Call& call) const;

 private:
  Gemm whole_;
  Gemm after_;
  std::optional<FinePass> pass_;
  Scratch sums_;
};

}  // namespace opsmith::sparse
