// The entries that a plan's main kernel doesn't cover. They are multiplied first, with the bias, and the main
// kernel takes that result as its addend.
#pragma once

#include <optional>

#include "fine.h"

namespace opsmith::sparse {

class Remainder {
 public:
  /// The time that this many entries add to a plan. It is empty if no pass can take them.
  static std::optional<double> seconds(const Problem& problem, int64_t entries);

  Remainder(const Problem& problem, Planner& planner, int64_t entries, FinePass::Select select,
            const Config& settings);

  /// The product that is left for the main kernel.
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
