// A weight as dense blocks and a remainder. A block that isn't full is filled with zeros.
#pragma once

#include <functional>

#include "opsmith/sparse/tiles.h"
#include "remainder.h"

namespace opsmith::sparse {

/// All of such a plan but the kernel that multiplies the blocks.
class BlockPlan : public Plan {
 public:
  /// Whether the kernel can also read the weight's own values, which will do if every block is full.
  enum class Reads : uint8_t { packed, in_place };

  /// Offers blocks of this shape: all that have entries, and only the fuller ones. `seconds` is the kernel's
  /// own time for so many.
  static void offer(const Problem& problem, Offers& offers, int height, int width,
                    const std::function<double(Cut, int64_t blocks)>& seconds, Reads reads = Reads::packed);

  BlockPlan(const Problem& problem, Planner& planner, Reads reads = Reads::packed);

  void prepare(const Context& context, const Call& call) const final;
  void run(const Context& context, const Call& call) const final;

 protected:
  const Cut& cut() const { return cut_; }
  bool in_place() const { return in_place_; }
  const Gemm& gemm() const { return remainder_.after(); }

 private:
  /// `call.b` has the blocks' rows one after another, or in place, each band's rows.
  virtual void multiply(const Context& context, const GemmCall& call, const TilesView& blocks) const = 0;

  Cut cut_;
  Remainder remainder_;
  bool in_place_;
  Scratch packed_;
};

}  // namespace opsmith::sparse
