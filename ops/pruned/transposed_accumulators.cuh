// The mma.sync accumulators for one M tile of x times one row block of the weight. Only the A operand can be
// sparse, so the weight is A, and the accumulators hold the output's transpose.
#pragma once

#include "column_store.cuh"

namespace opsmith::sparse {

inline constexpr int kBlockThreads = 128;

/// The four warps are arranged `kWarpsDown` along the output features, and the rest along the rows of x.
template <int kHeight, int kRows, int kWarpsDown>
struct TransposedAccumulators {
  static constexpr int kSlices = kHeight / kWarpsDown / 16;   ///< a warp's slices of 16 features
  static constexpr int kGroups = kRows * kWarpsDown / 4 / 8;  ///< its groups of 8 rows of x
  static constexpr int kPitch = kHeight + 4;
  static constexpr int kStagingBytes = kRows * kPitch * 4;

  float values[kSlices][kGroups][4] = {};

  static __device__ int feature(int slice) { return (threadIdx.x / 32 % kWarpsDown * kSlices + slice) * 16; }
  static __device__ int row(int group) { return (threadIdx.x / 32 / kWarpsDown * kGroups + group) * 8; }

  /// Transposes the accumulators in shared memory, applies the epilogue and stores them.
  __device__ void finish(char* shared, const GemmCall& call, const device::RowStore<4>& store,
                         int64_t first_row, int64_t first_column) const {
    auto* const staged = reinterpret_cast<float (*)[kPitch]>(shared);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kSlices * kGroups * 4; ++i) {
      const int slice = i / 4 / kGroups;
      const int group = i / 4 % kGroups;
      staged[row(group) + lane % 4 * 2 + i % 2][feature(slice) + lane / 4 + i / 2 % 2 * 8] =
          values[slice][group][i % 4];
    }
    __syncthreads();
    constexpr int kAcross = kHeight / 4;
    const int column = threadIdx.x % kAcross * 4;
    const ColumnStore columns(call, store, first_column + column);
#pragma unroll 1
    for (int down = threadIdx.x / kAcross; down < kRows; down += kBlockThreads / kAcross)
      columns(first_row + down, reinterpret_cast<const ColumnStore::Acc&>(staged[down][column]));
  }
};

}  // namespace opsmith::sparse
