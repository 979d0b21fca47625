// The run-time parameters of `cuda.strided`, a GEMM for operands of any size and alignment.
//
// A tile keeps its alignment in shared memory: each element's offset there equals its address, modulo 16
// bytes. So every copy moves aligned 16-byte chunks, and only the reads of single elements see the strides.
#pragma once

#include "opsmith/device/fast_divmod.h"
#include "opsmith/device/gemm_call.h"

namespace opsmith::strided {

inline constexpr int kMaxThreads = 256;
inline constexpr int kStages = 4;

/// What one worker sums: a warp's tile on tensor cores, or a thread's on FMA units.
struct WorkerShape {
  bool is_warp;
  int rows, columns;

  bool operator==(const WorkerShape&) const = default;
};

/// A tile of a few matrices, as lines of contiguous elements. Pitches and strides count elements.
struct TileLayout {
  /// Packed lines are copied as one run, and so are packed matrices.
  enum class Run : uint8_t { line, matrix, tile };

  bool by_rows;  ///< whether a line is a row
  Run run;
  int line_pitch, matrix_pitch;
  int elements;  ///< of shared memory, a whole number of chunks
  int64_t line_stride, matrix_stride;
  int chunks;                       ///< in a run
  device::FastDivmod lanes;         ///< threads that share a run
  device::FastDivmod runs_at_once;  ///< of each matrix
  int runs;                         ///< in a matrix
  int64_t run_step;                 ///< between the runs of a thread

  OPSMITH_HOST_DEVICE int row_pitch() const { return by_rows ? line_pitch : 1; }
  OPSMITH_HOST_DEVICE int column_pitch() const { return by_rows ? 1 : line_pitch; }
};

/// Where the sums of split-K meet, and how they are stored.
enum class Finish : uint8_t {
  chunks,    ///< nothing is split or fused, so rounded tiles are copied out
  elements,  ///< a thread adds the parts of one element, and applies the epilogue
  cluster,   ///< the same, across the blocks of a cluster
  partials,  ///< each block stores its sums for a second pass
};

struct Parameters {
  GemmCall call;
  TileLayout a, b, out;  ///< b is n × k
  int tile_m, tile_n, matrices;
  int depth;                                            ///< of a stage
  int split_k;                                          ///< of a block
  device::FastDivmod splits, tiles_n, tiles_m, groups;  ///< of the grid, fastest first
  device::FastDivmod across, down, parts;               ///< of a block's workers, fastest first
  device::FastDivmod out_length, out_lines;
  int stage_bytes;
  int inbox;  ///< the offset in bytes where a cluster's other blocks leave their sums
  uint32_t prefetching_blocks;
  Finish finish;
  bool is_bare;  ///< whether sums are only rounded to the operands' dtype
};

}  // namespace opsmith::strided
