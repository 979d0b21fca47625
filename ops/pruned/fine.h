// Single entries, without tensor cores. A block keeps some whole rows of x in shared memory, transposed, so
// that one load gives an entry's column for several of them.
#pragma once

#include "opsmith/gemm.h"
#include "opsmith/sparse/format.h"

namespace opsmith::sparse {

/// A warp finishes so many of the weight's rows at a time. They are sorted by length within such a group.
inline constexpr int kGroupFeatures = 32;
/// It loads up to so many pairs of terms ahead, so as many spare ones end the last group.
inline constexpr int kPipelinePairs = 128;

/// Two entries of one row, which a thread loads at once.
struct alignas(16) TermPair {
  /// A place says at which byte of a block's x its column is. In a row's last pair, the first also has kLast
  /// and the row's unit in the group.
  static constexpr uint32_t kByteBits = (1 << 24) - 1;
  static constexpr uint32_t kLast = 1 << 30;
  /// Padding lacks it, and so costs none of shared memory's bandwidth.
  static constexpr uint32_t kEntry = 1U << 31;
  /// Of the column's first lane. The others' are this XOR 16 times their numbers, which spreads a lane over
  /// the banks.
  static OPSMITH_HOST_DEVICE uint32_t byte_of(int32_t column, int lanes) {
    return 16 * (column * lanes + (column & (lanes - 1)));
  }
  static OPSMITH_HOST_DEVICE int feature_in(uint32_t metadata) {
    return static_cast<int>(metadata >> 24) % kGroupFeatures;
  }

  struct {
    uint32_t metadata;
    float value;
  } terms[2];
};

/// Sliced ELL. A slice is the rows that a warp takes together, and a step has a TermPair for each of them.
struct SlicesView {
  struct alignas(16) Group {
    int32_t index;
    int32_t first;  ///< of its steps
    int32_t steps;
  };

  int height;  ///< of a slice
  int32_t groups;
  int64_t slots;  ///< terms, padding included
  const Group* longest_first;
  const uint32_t* metadata;  ///< for each slot
  const int32_t* positions;  ///< in the values, or -1
};

/// The step of a plan that multiplies by some of the weight's entries, and finishes the product.
class FinePass {
 public:
  /// Leaves the entries that the pass is for. It is given the settings that the pass was made with.
  using Select = void (*)(Entries& entries, const Config& settings);

  /// The threads that share an entry, each with 16 bytes of its column: 1, 2, 4 or 8, as far as shared memory
  /// holds their rows. Empty if it holds none.
  static std::vector<int> lane_counts(const Problem& problem, const Gemm& gemm);
  /// The lane count that should be quickest, or 0 if there is none.
  static int best_lanes(const Problem& problem, const Gemm& gemm, int64_t entries);
  static double seconds(const Problem& problem, const Gemm& gemm, int64_t entries, int lanes);

  FinePass(const Problem& problem, Planner& planner, const Gemm& gemm, int lanes, Select select = nullptr,
           const Config& settings = {});

  void prepare(const Context& context, const Call& call) const;
  /// `bound` has the layouts of the Gemm that was planned.
  void run(const Context& context, const Call& call, const GemmCall& bound) const;

 private:
  Gemm gemm_;
  int lanes_;
  Select select_;
  Config key_;
  Scratch terms_;
};

}  // namespace opsmith::sparse
