// From stored rows to evenly loaded groups of threads.
#pragma once

#include "opsmith/sparse/format.h"

namespace opsmith::sparse {

/// Adjacent stored entries of one row.
struct Segment {
  int32_t row;
  int32_t begin;
  int32_t end;
};
/// Segments that run together: those of one range of columns.
using Segments = std::vector<Segment>;

/// What one group of threads does. `splits` adjacent groups have the same range, take turns along it and
/// then combine their totals. Their number is a power of two, and divides the first one's place in the block.
struct alignas(16) Task {
  int32_t begin = 0;
  int32_t end = 0;
  int32_t row = -1;
  uint16_t splits = 1;
  uint16_t max_splits = 1;  ///< in its block
};

/// Each row of a CSR matrix as a segment.
Segments rows_of(const Indices& indptr);

/// Tasks for whole blocks. In each partition the longest rows come first, so that a block's groups finish
/// together and the last blocks are short. Among similar lengths, rows with one landmark are adjacent, so
/// that a block finds their common columns in L1. A row that would hold up even a whole block is cut across
/// blocks.
std::vector<Task> make_tasks(const Pattern& pattern, const std::vector<Segments>& partitions,
                             int rows_per_block, int piece);

/// The row of each task that gives a result, which is the first of its sharers; -1 for the others.
Indices result_rows(const std::vector<Task>& tasks);

}  // namespace opsmith::sparse
