// Decides how a stage's loops are split, bound to threads, unrolled and vectorised.
#pragma once

#include "settings.h"
#include "sizes.h"

namespace opsmith::sparse::expression {

/// The main loop is cut into pieces, and a team of `splits` × `lanes` threads in one warp takes each. Its
/// `splits` groups take the piece's entries in turn. Each of a group's `lanes` takes a vector of the feature
/// index, and the lanes compute together any dense sum that doesn't depend on that index.
struct Schedule {
  Schedule(const Sizes& sizes, const Stage& stage, const Settings& settings, const Config& candidate,
           bool on_gpu);

  bool has_main_loop() const { return entry || range >= 0; }
  /// Whether its pieces come from a Decomposition.
  bool is_listed() const { return !format.text().empty(); }
  /// The elements of this index that a thread takes at once.
  int vector_for(int64_t extent) const;

  Expr reduction;    ///< that the main loop computes. Null if each entry has a result, or if there is no loop
  Expr entry;        ///< the `has` that the main loop follows, if any
  int mode = 0;      ///< its coordinate that is the row
  Index range = -1;  ///< or else the dense index that it runs over
  Index feature = -1;
  Indices items;  ///< the result's remaining indices

  bool on_gpu, shares_sums = false;
  int vector = 1, lanes = 1, splits = 1, unroll = 1, threads = 1;
  int piece = 0;  ///< the most entries in one; 0 leaves rows whole
  int64_t tiles = 1, item_count = 1, together = 1;
  bool prefetches = false;  ///< whether columns are read one unrolled run ahead
  int64_t state_bytes = 0;  ///< of the reduction, for one item of one piece, at most
  Config format;

 private:
  void find_main_loop(const Sizes& sizes, const Stage& stage);
  void bind_lanes(const Sizes& sizes, const Stage& stage, const Config& config);
  void split_main_loop(const Sizes& sizes, const Config& config);
};

/// Chooses the index for a reduction's outer, dense loop, so that a pattern can drive the loops inside it.
Index first_dense_index(const Expr& condition, const Indices& unbound);

}  // namespace opsmith::sparse::expression
