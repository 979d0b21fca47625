// Bounds a loop's induction variables from its trip count.
#pragma once

#include <optional>
#include <vector>

#include "sass/loops.h"
#include "sass/values.h"

namespace opsmith::sass {

class Induction {
 public:
  /// Returns an Induction for each loop of the forest.
  static std::vector<Induction> of_loops(const Function& function, const FlowGraph& graph,
                                         const LoopForest& forest);

  /// Extends the state on entering the loop to cover the start of every iteration.
  void cover_iterations(Registers& entry) const;
  /// Gives the counters in `state` the values that they have in `covered`.
  void copy_counters(const Registers& covered, Registers& state) const;

 private:
  struct Counter {
    int reg = 0;
    std::int64_t step = 0;
    int instruction = 0;
    bool every_iteration = false;
  };
  /// The loop goes on while the counter is below (or, counting down, above) the limit.
  struct ExitTest {
    Counter counter;
    Operand limit;
    bool stepped_first = false;
    bool inclusive = false;
  };

  std::optional<ExitTest> find_exit_test(const Function& function, const FlowGraph& graph,
                                         const LoopNode& loop, const std::vector<std::uint8_t>& writes) const;
  std::optional<std::int64_t> max_back_edges(const Registers& entry) const;

  std::vector<Counter> counters_;
  std::optional<ExitTest> exit_;
};

}  // namespace opsmith::sass
