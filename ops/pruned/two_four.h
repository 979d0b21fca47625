// A weight as a 2:4 part, with two values for every four columns of a row, and a remainder.
#pragma once

#include "remainder.h"

namespace opsmith::sparse {

/// The 2:4 metadata, which says which two of each four columns hold values. Its tiles are column-major.
struct MetadataView {
  static constexpr int kSide = 64;
  static constexpr int kWordsInTile = kSide * kSide / 32;
  static constexpr int kTileBytes = kWordsInTile * 4;
  /// The metadata is padded to multiples of these, so that kernels need no bounds checks.
  static constexpr int kWholeRows = 512;
  static constexpr int kWholeColumns = 128;

  OPSMITH_HOST_DEVICE int64_t first_word(int64_t row_block, int64_t across) const {
    return (across * tiles_down + row_block) * kWordsInTile;
  }

  /// The location of the four bits for a group of four columns. Within a tile they are in the tensor cores'
  /// order: by 16 rows, then by lane.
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

/// The part of a 2:4 plan that doesn't depend on its kernel.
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
