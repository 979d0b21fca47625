// Turns a warp's accumulators into an MMA's operand, or into rows of a tensor.
#pragma once

#include "../../common/registers.cuh"
#include "../call.h"
#include "opsmith/device/mma_sync.cuh"

namespace opsmith::attention {

/// The accumulator layout of 16 columns already matches that of an A operand.
template <class T, int kSteps>
__device__ void to_operand(const float (&from)[8 * kSteps], uint32_t (&to)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) to[i / 4][i % 4] = device::pack<T>(from[2 * i], from[2 * i + 1]);
}

/// A warp's 16 rows on their way out, as boxes of 64 columns with the 128-byte swizzle.
template <class T, int kColumns, int kBoxBytes = 16 * 128>
struct StagedRows {
  char* data;
  /// Addresses that the compiler could compute early would take registers all through the mainloop.
  unsigned lane = kept(threadIdx.x) % 32;

  __device__ uint4& chunk(int row, int index) const {
    return reinterpret_cast<uint4*>(data + index / 8 * kBoxBytes + row * 128)[index % 8 ^ row % 8];
  }

  /// Takes one of the thread's two rows. One that isn't kept becomes zeros, even if it holds a NaN.
  __device__ void put(const float (&sums)[kColumns / 2], int half, float factor, bool is_kept = true) const {
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
      const float* pair = sums + 4 * group + 2 * half;
      const uint32_t bits = device::pack<T>(pair[0] * factor, pair[1] * factor);
      (&chunk(lane / 4 + 8 * half, group).x)[lane % 4] = is_kept ? bits : 0;
    }
  }

  /// Stores what lies within the matrix at `to`, 16 bytes for each lane.
  __device__ void store(T* to, int64_t row_stride, int top, int rows, int64_t columns) const {
    constexpr int kChunks = kColumns / 8;
    const int index = lane % kChunks;
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < kChunks / 2; ++i) {
      const int row = i * (32 / kChunks) + lane / kChunks;
      if (top + row >= 0 && top + row < rows && 8 * index < columns)
        reinterpret_cast<uint4*>(to + (top + row) * row_stride)[index] = chunk(row, index);
    }
    __syncwarp();
  }
};

}  // namespace opsmith::attention
