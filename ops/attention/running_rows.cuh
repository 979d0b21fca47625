// The softmax of FlashAttention, which takes keys a few at a time and keeps its sums under the peak so far.
#pragma once

#include "direct.h"
#include "opsmith/device/activation.cuh"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"

namespace opsmith::sparse {

template <class Combine>
__device__ float across_quad(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

/// A warp's `kSlices` slices of 16 queries, which meet `kRun` keys at once. A thread has two rows of each,
/// and two columns in every eight: element e of a group is in row `quad + 8·(e / 2)` and column `2·(lane % 4)
/// + e % 2`.
template <class T, int kDim, int kSlices, int kRun>
struct RunningRows {
  using Scores = float[kSlices][kRun / 8][4];
  /// Weights and their total are raised by this power of two, or float16 would have few bits for small ones.
  static constexpr float kLift = std::is_same_v<T, __half> ? 15 : 0;

  float sums[kSlices][kDim / 8][4] = {};
  float peaks[kSlices][2];
  float decays[kSlices][2];       ///< from the peaks before to these
  float totals[kSlices][2] = {};  ///< of this thread's columns alone

  __device__ RunningRows() {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) peaks[i / 2][i % 2] = -INFINITY;
  }

  static __device__ int top(int slice) { return (threadIdx.x / 32 * kSlices + slice) * 16; }
  static __device__ int row(int slice, int half) { return top(slice) + threadIdx.x % 32 / 4 + 8 * half; }

  static __device__ void hide(const uint64_t* masks, int first, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const uint64_t own = masks[row(i / 2, i % 2)] >> (first + threadIdx.x % 4 * 2);
#pragma unroll
      for (int j = 0; j < kRun / 4; ++j) {
        if (!(own >> (j / 2 * 8 + j % 2) & 1)) scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
      }
    }
  }

  /// Turns scores into weights under each row's new peak. The sums must then be rescaled.
  __device__ void weigh(Scores& scores, float scale_log2) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int slice = i / 2;
      const int half = i % 2;
      float peak = peaks[slice][half];
#pragma unroll
      for (int j = 0; j < kRun / 4; ++j) peak = fmaxf(peak, scores[slice][j / 2][2 * half + j % 2]);
      peak = across_quad(peak, [](float a, float b) { return fmaxf(a, b); });
      const float base = peak == -INFINITY ? 0 : peak;  // of a row that has met no key yet
      decays[slice][half] = device::quick_exp2((peaks[slice][half] - base) * scale_log2);
      peaks[slice][half] = peak;
      totals[slice][half] *= decays[slice][half];
#pragma unroll
      for (int j = 0; j < kRun / 4; ++j) {
        float& score = scores[slice][j / 2][2 * half + j % 2];
        score = device::quick_exp2(fmaf(score - base, scale_log2, kLift));
        totals[slice][half] += score;
      }
    }
  }

  __device__ void rescale() {
#pragma unroll
    for (int i = 0; i < kSlices * kDim / 2; ++i) {
      const int slice = i / (kDim / 2);
      sums[slice][i / 4 % (kDim / 8)][i % 4] *= decays[slice][i / 2 % 2];
    }
  }

  /// Two groups of weights lie in a thread just as one MMA's first operand must.
  static __device__ void as_operand(const Scores& weights, int slice, int key, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = weights[slice][key / 8 + i / 2] + i % 2 * 2;
      a[i] = device::pack<T>(pair[0], pair[1]);
    }
  }

  /// By way of the warp's own rows of a shared tile, so that memory gets whole chunks.
  template <class Staging>
  __device__ void store(Staging staging, const Dense& out, int64_t first_row, const Attention& call) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const float total = across_quad(totals[i / 2][i % 2], [](float a, float b) { return a + b; });
      const float factor = 1 / total;
      const int64_t query = first_row + row(i / 2, i % 2);
      const uint32_t kept_bits = total == 0 && query < call.queries && call.sees_no_key(query) ? 0 : ~0u;
#pragma unroll
      for (int group = 0; group < kDim / 8; ++group) {
        const float* pair = sums[i / 2][group] + i % 2 * 2;
        reinterpret_cast<uint32_t*>(&staging.chunk(row(i / 2, i % 2), 8 * group))[lane % 4] =
            device::pack<T>(pair[0] * factor, pair[1] * factor) & kept_bits;
      }
    }
    __syncwarp();
    const int column = lane % Staging::kChunks * 8;
#pragma unroll 4
    for (int at = top(0) + lane / Staging::kChunks; at < top(kSlices); at += 32 / Staging::kChunks) {
      if (first_row + at < call.queries && column < call.width) {
        reinterpret_cast<uint4&>(out.at<T>(first_row + at, column)) =
            reinterpret_cast<const uint4&>(staging.chunk(at, column));
      }
    }
  }
};

}  // namespace opsmith::sparse
