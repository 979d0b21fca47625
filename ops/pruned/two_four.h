// A weight as a 2:4 part, with two values for every four columns of a row, and a remainder.
#pragma once

#include "remainder.h"

namespace opsmith::sparse {

inline constexpr int kTwoFourHeight = 64;
inline constexpr int kTwoFourWidth = 128;

/// Which two of each four columns the values are for, tile after tile along each band.
struct PlacesView {
  static constexpr int kWordsInTile = kTwoFourHeight * kTwoFourWidth / 32;

  /// Where the four bits for a column's four are. It is the order in which `mma_sync_two_four` takes them: by
  /// 16 rows, then by lane, then by 64 columns.
  struct Spot {
    int64_t word;
    int shift;
  };
  Spot spot(int64_t row, int64_t column) const {
    const int64_t tile = row / kTwoFourHeight * tiles_across + column / kTwoFourWidth;
    const int64_t lane = row % 8 * 4 + column % 64 / 16;
    return {tile * kWordsInTile + (row % kTwoFourHeight / 16 * 32 + lane) * 2 + column % kTwoFourWidth / 64,
            static_cast<int>(row % 16 / 8 * 16 + column % 16 / 4 * 4)};
  }

  int32_t bands;
  int32_t tiles_across;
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
  virtual void multiply(const Context& context, const GemmCall& call, const PlacesView& places) const = 0;

  Remainder remainder_;
  bool in_place_;
  Scratch packed_;
};

}  // namespace opsmith::sparse
