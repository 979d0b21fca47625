// Load balancing: turns stored rows into tasks of similar length.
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

/// The work of one group of threads. `splits` adjacent groups interleave over the same range, and then reduce
/// their results. `splits` is a power of two, and divides the first group's index in the block.
struct alignas(16) Task {
  int32_t begin = 0;
  int32_t end = 0;
  int32_t row = -1;
  uint16_t splits = 1;
  uint16_t max_splits = 1;  ///< in its block
};

/// Each row of a CSR matrix as a segment.
Segments rows_of(const Indices& indptr);

/// Makes tasks for whole blocks. In each partition the longest rows come first, so that a block's groups
/// finish together and the last blocks are short. Among similar lengths, rows with the same MinHash
/// (`landmarks`) are adjacent, so that they share columns in L1. A row too long for one block is split across
/// several.
std::vector<Task> make_tasks(const Pattern& pattern, const std::vector<Segments>& partitions,
                             int rows_per_block, int piece);

/// The output row of the first task of each split, and -1 for the others.
Indices result_rows(const std::vector<Task>& tasks);

}  // namespace opsmith::sparse
