// FlashAttention's online softmax, with its output accumulators.
#pragma once

#include "direct.h"
#include "opsmith/device/fast_math.cuh"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"

namespace opsmith::sparse {

template <class Combine>
__device__ float quad_allreduce(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

/// The state of a warp's `kSlices` slices of 16 queries, which see `kStepN` keys per step. Element e of a
/// thread's group of 8 columns is in row `lane / 4 + 8·(e / 2)` and column `2·(lane % 4) + e % 2`.
template <class T, int kHeadDim, int kSlices, int kStepN>
struct OnlineSoftmax {
  using Scores = float[kSlices][kStepN / 8][4];
  /// Probabilities and row sums are scaled by 2^kMaxOffset, so that small ones keep their bits in float16.
  static constexpr float kMaxOffset = std::is_same_v<T, __half> ? 15 : 0;

  float acc_o[kSlices][kHeadDim / 8][4] = {};
  float row_max[kSlices][2];
  float row_scale[kSlices][2];     ///< the rescale factor from the previous row max to this one
  float row_sum[kSlices][2] = {};  ///< over this thread's columns only

  __device__ OnlineSoftmax() {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) row_max[i / 2][i % 2] = -INFINITY;
  }

  static __device__ int slice_row(int slice) { return (threadIdx.x / 32 * kSlices + slice) * 16; }
  static __device__ int row(int slice, int half) {
    return slice_row(slice) + threadIdx.x % 32 / 4 + 8 * half;
  }

  static __device__ void apply_mask(const uint64_t* masks, int first, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const uint64_t own = masks[row(i / 2, i % 2)] >> (first + threadIdx.x % 4 * 2);
#pragma unroll
      for (int j = 0; j < kStepN / 4; ++j) {
        if (!(own >> (j / 2 * 8 + j % 2) & 1)) scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
      }
    }
  }

  /// Updates the row max and row sum, and turns scores into probabilities. `rescale` must follow.
  __device__ void update(Scores& scores, float scale_log2) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int slice = i / 2;
      const int half = i % 2;
      float new_max = row_max[slice][half];
#pragma unroll
      for (int j = 0; j < kStepN / 4; ++j) new_max = fmaxf(new_max, scores[slice][j / 2][2 * half + j % 2]);
      new_max = quad_allreduce(new_max, [](float a, float b) { return fmaxf(a, b); });
      const float base = new_max == -INFINITY ? 0 : new_max;  // -inf means that the row has seen no key yet
      row_scale[slice][half] = device::fast_exp2((row_max[slice][half] - base) * scale_log2);
      row_max[slice][half] = new_max;
      row_sum[slice][half] *= row_scale[slice][half];
#pragma unroll
      for (int j = 0; j < kStepN / 4; ++j) {
        float& score = scores[slice][j / 2][2 * half + j % 2];
        score = device::fast_exp2(fmaf(score - base, scale_log2, kMaxOffset));
        row_sum[slice][half] += score;
      }
    }
  }

  __device__ void rescale() {
#pragma unroll
    for (int i = 0; i < kSlices * kHeadDim / 2; ++i) {
      const int slice = i / (kHeadDim / 2);
      acc_o[slice][i / 4 % (kHeadDim / 8)][i % 4] *= row_scale[slice][i / 2 % 2];
    }
  }

  /// Packs 16 columns of probabilities. Their accumulator layout already matches an MMA's A operand.
  static __device__ void to_a_fragment(const Scores& probs, int slice, int key, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = probs[slice][key / 8 + i / 2] + i % 2 * 2;
      a[i] = device::pack<T>(pair[0], pair[1]);
    }
  }

  /// Normalises O and stores it. It is staged in the warp's rows of a shared tile, so that stores are 16
  /// bytes.
  template <class Staging>
  __device__ void store(Staging staging, const Dense& out, int64_t first_row, const Attention& call) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const float sum = quad_allreduce(row_sum[i / 2][i % 2], [](float a, float b) { return a + b; });
      const float factor = 1 / sum;
      const int64_t query = first_row + row(i / 2, i % 2);
      const uint32_t kept_bits = sum == 0 && query < call.queries && call.sees_no_key(query) ? 0 : ~0u;
#pragma unroll
      for (int group = 0; group < kHeadDim / 8; ++group) {
        const float* pair = acc_o[i / 2][group] + i % 2 * 2;
        reinterpret_cast<uint32_t*>(&staging.chunk(row(i / 2, i % 2), 8 * group))[lane % 4] =
            device::pack<T>(pair[0] * factor, pair[1] * factor) & kept_bits;
      }
    }
    __syncwarp();
    const int column = lane % Staging::kChunks * 8;
#pragma unroll 4
    for (int at = slice_row(0) + lane / Staging::kChunks; at < slice_row(kSlices);
         at += 32 / Staging::kChunks) {
      if (first_row + at < call.queries && column < call.value_dim) {
        reinterpret_cast<uint4&>(out.at<T>(first_row + at, column)) =
            reinterpret_cast<const uint4&>(staging.chunk(at, column));
      }
    }
  }
};

}  // namespace opsmith::sparse
