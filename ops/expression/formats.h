// Decomposes a pattern into pieces of rows, which are the work items of one launch.
#pragma once

#include "opsmith/device/expression_launch.h"
#include "schedule.h"

namespace opsmith::sparse::expression {

/// A space as a CSR matrix whose rows are coordinate `mode`. Its columns are coordinate 1 if `mode` is 0, and
/// otherwise coordinate 0.
struct View {
  View(const Context& context, const Arguments& arguments, const Space& space, int mode);

  const Pattern* pattern;
  const int32_t* order = nullptr;  ///< each entry's position in the space; null for mode 0
};

/// CSR, ELL, hyb or BSR, as a list of pieces. Long ones come first.
struct Decomposition : Prepared::Format {
  /// `format` has one format's settings. `length` bounds CSR's and BSR's pieces, unless it is 0.
  static const Decomposition& of(const Context& context, const Pattern& pattern, const Config& format,
                                 int length);

  Tensor pieces, early_merges, merges;  ///< of generated::Piece
  int64_t piece_count = 0, early_count = 0, merge_count = 0, partial_count = 0;
  Tensor columns, positions;
  std::vector<Text> summary;
};

/// Validates CSR arrays that are on the host, and copies them to the device.
std::shared_ptr<const Pattern> upload_pattern(const Indices& indptr, const Indices& indices, int64_t columns,
                                              Device device);

/// Lines that say how a stage's main loop finds its entries.
std::vector<Text> describe_format(const Context& context, const Problem& problem, const Sizes& sizes,
                                  const Stage& stage, const Schedule& schedule);

}  // namespace opsmith::sparse::expression
