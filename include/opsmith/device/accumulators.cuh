#pragma once

#include "opsmith/device/hopper_parameters.h"

namespace opsmith::device {

/// A warpgroup's WGMMA accumulators: `kSlices` slices of 64 rows by `kColumns`. A thread's values[s][4j + 2h
/// + e] is row 16·warp + lane/4 + 8h and column 8j + 2·(lane%4) + e of slice s. The epilogue handles them in
/// subtiles, which are numbered slice by slice.
template <int kSlices_, int kColumns_>
struct Accumulators {
  static constexpr int kSlices = kSlices_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kSubtileColumns = subtile_columns(kColumns, 2);
  static constexpr int kSubtilesN = kColumns / kSubtileColumns;
  static constexpr int kSubtiles = kSlices * kSubtilesN;
  using Subtile = float[kSubtileColumns / 2];

  float values[kSlices][kColumns / 2];

  /// The index must be known at compile time.
  __device__ float* subtile(int index) {
    return values[index / kSubtilesN] + index % kSubtilesN * (kSubtileColumns / 2);
  }

  /// Copies a subtile chosen at run time. Registers can't be indexed, so each subtile has a branch.
  template <int kCandidate = 0>
  __device__ void copy_subtile(int index, Subtile& to) {
    if constexpr (kCandidate + 1 < kSubtiles) {
      if (index != kCandidate) return copy_subtile<kCandidate + 1>(index, to);
    }
    // The compiler would turn plain assignments into selects, or into an array in local memory.
#pragma unroll
    for (int i = 0; i < kSubtileColumns / 2; ++i)
      asm volatile("mov.f32 %0, %1;" : "=f"(to[i]) : "f"(subtile(kCandidate)[i]));
  }
};

}  // namespace opsmith::device
