// A weight as dense, square blocks and a remainder. A block that isn't full is filled with zeros.
#pragma once

#include "opsmith/sparse/tiles.h"
#include "remainder.h"

namespace opsmith::sparse {

/// The part of a block-sparse plan that doesn't depend on its kernel.
class BlockPlan : public Plan {
 public:
  /// A block costs about as much as a sixteenth of its elements do as single entries.
  static constexpr int kBreakEven = 16;

  /// Whether the kernel can also read the kept values in place, which needs every block to be full. Every
  /// kernel reads a dense weight in place, and declines one with partly filled blocks.
  enum class Reads : uint8_t { packed, in_place };

  struct Choice {
    Tiling tiling;
    int64_t blocks;
    double other_seconds;  ///< for packing and the remainder
  };
  /// The tilings for a block size of 32 or 64: every nonempty block, or only those above break-even.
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

  /// Queues the remainder and the packing. The result's `b` is the dense weight if there is one. Otherwise it
  /// is the packed blocks, or the values in place.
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
