// Unstructured sparsity, without tensor cores. A block keeps an M tile of x transposed in shared memory, so
// that one load gives an entry's column for several rows.
#pragma once

#include "opsmith/gemm.h"
#include "opsmith/sparse/format.h"

namespace opsmith::sparse {

/// A warp computes a group of this many output features at a time. A group's rows are sorted by length.
inline constexpr int kGroupFeatures = 32;
/// A warp prefetches up to this many pairs, so the last group is followed by as much padding.
inline constexpr int kPipelinePairs = 128;

/// Two entries of one row, which a thread loads at once.
struct alignas(16) TermPair {
  /// The low bits of `metadata` are the byte offset of the entry's column in shared memory. In a row's last
  /// pair, the first term also has kLast, and the row's feature within its group.
  static constexpr uint32_t kByteBits = (1 << 24) - 1;
  static constexpr uint32_t kLast = 1 << 30;
  /// Padding lacks this bit, and so uses no shared-memory bandwidth.
  static constexpr uint32_t kEntry = 1U << 31;
  /// The byte offset for a column's first lane. Lane i XORs it with 16·i, which avoids bank conflicts.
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
  /// Removes the entries that this pass doesn't handle. It receives the pass's `settings`.
  using Select = void (*)(Entries& entries, const Config& settings);

  /// The possible numbers of threads per entry, each with 16 bytes of its column: those of 1, 2, 4 and 8
  /// whose M tile fits in shared memory.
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
