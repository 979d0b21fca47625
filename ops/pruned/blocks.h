// A weight as dense, square blocks and a remainder. A block that isn't full is filled with zeros.
#pragma once

#include "opsmith/sparse/tiles.h"
#include "remainder.h"

namespace opsmith::sparse {

/// All of such a plan but the kernel that multiplies the blocks.
class BlockPlan : public Plan {
 public:
  /// A block costs about as much as a sixteenth of its elements do as single entries.
  static constexpr int kBreakEven = 16;

  /// Whether the kernel can also read the kept values where they lie, which will do if every block is full.
  /// Every kernel reads a dense weight where it lies, and declines one whose blocks aren't all full.
  enum class Reads : uint8_t { packed, in_place };

  struct Choice {
    Tiling tiling;
    int64_t blocks;
    double other_seconds;  ///< for packing and the remainder
  };
  /// Of blocks of 32 or 64: all that have entries, and only the fuller ones.
  static std::vector<Choice> choices(const Problem& problem, const Context& context, int side,
                                     Reads reads = Reads::packed);

  BlockPlan(const Problem& problem, Planner& planner, Reads reads = Reads::packed);

  void prepare(const Context& context, const Call& call) const override;

 protected:
  const Tiling& tiling() const { return tiling_; }
  bool in_place() const { return in_place_; }
  /// The stride of the dense weight's rows, or 0 if the problem has only the kept values.
  int64_t dense_stride() const { return dense_stride_; }
  const Gemm& gemm() const { return remainder_.after(); }
  const TilesView& blocks(const Context& context, const Call& call) const;

  /// Queues the other steps. The result's `b` is the dense weight if there is one. Otherwise it has the
  /// blocks' rows one after another, or in place, the bands'.
  GemmCall start(const Context& context, const Call& call) const;

 private:
  Tiling tiling_;
  Remainder remainder_;
  bool in_place_;
  bool needs_tiles_;
  int64_t dense_stride_;
  Scratch packed_;
};

}  // namespace opsmith::sparse
