// CSR, ELL and hyb. Each is a list of segments over arrays of entries, so that one kernel runs them all.
#pragma once

#include "passes/passes.h"

namespace opsmith::sparse {

struct StoredRows {
  /// All of the pattern as CSR, which copies nothing.
  explicit StoredRows(const Pattern& pattern);
  /// What the rules left of it. A row that is empty in the pattern gets a segment too, to write its zeros.
  StoredRows(const Pattern& pattern, const Entries& left, const Storage& storage);

  StoredEntries arrays() const { return {columns.as<int32_t>(), positions.as<int32_t>()}; }

  std::vector<Segments> partitions;
  Tensor columns;
  Tensor positions;
  std::vector<Text> summary;  ///< lines for `explain`
};

/// "name: 90 entries in 100 slots, 10% padding"
Text describe_part(const Text& name, int64_t entries, int64_t slots);

}  // namespace opsmith::sparse
