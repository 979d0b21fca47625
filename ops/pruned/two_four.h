// A weight as a 2:4 part, with two values for every four columns of a row, and a remainder.
#pragma once

#include "remainder.h"

namespace opsmith::sparse {

/// Which two of each four columns the values are for. They lie in square tiles, column after column.
struct MetadataView {
  static constexpr int kSide = 64;
  static constexpr int kWordsInTile = kSide * kSide / 32;
  static constexpr int kTileBytes = kWordsInTile * 4;
  /// The tiles cover multiples of these, so that kernels needn't mind the edges.
  static constexpr int kWholeRows = 512;
  static constexpr int kWholeColumns = 128;

  OPSMITH_HOST_DEVICE int64_t first_word(int64_t row_block, int64_t across) const {
    return (across * tiles_down + row_block) * kWordsInTile;
  }

  /// Where the four bits for a column's four are. Within a tile it is the order in which the tensor cores
  /// take them: by 16 rows, then by lane.
  struct BitAddress {
    int64_t word;
    int shift;
  };
  BitAddress bit_address(int64_t row, int64_t column) const {
    const int64_t lane = row % 8 * 4 + column % kSide / 16;
    return {first_word(row / kSide, column / kSide) + row % kSide / 16 * 32 + lane,
            static_cast<int>(row % 16 / 8 * 16 + column % 16 / 4 * 4)};
  }

  int64_t tiles_down;
  const uint32_t* words;
};

/// All of such a plan but the kernel that multiplies the 2:4 part.
class TwoFourPlan : public Plan {
 public:
  /// What packing and the remainder add to the kernel's own time. It declines a weight that doesn't suit.
  static double other_seconds(const Problem& problem, const Context& context);

  TwoFourPlan(const Problem& problem, Planner& planner);

  void prepare(const Context& context, const Call& call) const final;
  void run(const Context& context, const Call& call) const final;

 protected:
  const Gemm& gemm() const { return remainder_.after(); }

 private:
  /// `call.b` has a row of values for each of the weight's, in whole, aligned 16-byte vectors.
  virtual void multiply(const Context& context, const GemmCall& call, const MetadataView& metadata) const = 0;

  Remainder remainder_;
  bool in_place_;
  Scratch packed_;
};

}  // namespace opsmith::sparse
