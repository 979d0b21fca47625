// FlashAttention's online softmax for a warp's 16 queries, with its output accumulators.
#pragma once

#include "fragments.cuh"
#include "opsmith/device/fast_math.cuh"
#include "splits.h"
#include "step_mask.cuh"

namespace opsmith::attention {

inline constexpr float kLog2E = M_LOG2E;
/// Probabilities and row sums are scaled by 2 to this power, so that small ones keep their bits in float16.
template <class T>
inline constexpr float kMaxOffset = std::is_same_v<T, __half> ? 15 : 0;

template <class T>
__device__ void store_lse(const Tiled& job, int batch, int head, int query, RowState state) {
  if (!job.call.lse.data) return;
  float* terms = job.call.lse.row<float>(batch, head, query);
  const float largest = state.max * job.exponent_scale;
  const float rest =
      fmaf(state.max, job.exponent_scale, -largest) + (__log2f(state.sum) - kMaxOffset<T>) / kLog2E;
  terms[0] = state.sum == 0 ? NAN : largest;
  terms[job.call.lse.column_stride] = state.sum <= 0 ? 0 : rest;
}

template <class T, int kDim>
struct OnlineSoftmax {
  float out[kDim / 2] = {};
  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};    ///< over this thread's columns only
  float row_scale[2] = {};  ///< from the previous row max to this one
  uint32_t seen[2] = {};    ///< not 0 once one of this thread's columns has counted

  /// Masks the scores, updates the row max and row sum, and leaves probabilities. `rescale` must follow.
  template <int kWidth>
  __device__ void update(const Tiled& job, const StepMask<kWidth, false>& mask, float (&scores)[kWidth / 2]) {
    mask.add_biases(scores);
    mask.hide(scores, -INFINITY);
    const float factor = job.exponent_scale * kLog2E;
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seen[half] |= mask.visible(half);
      float largest = row_max[half];
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) largest = fmaxf(largest, scores[i / 2 * 4 + 2 * half + i % 2]);
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, 2));
      base[half] = largest == -INFINITY ? 0 : largest;
      row_scale[half] = device::fast_exp2((row_max[half] - base[half]) * factor);
      row_max[half] = largest;
    }
    // One FMA scales a score and subtracts the row max, but that rounds the scaled max, so it must be small.
    if (__any_sync(~0U, fmaxf(fabsf(base[0]), fabsf(base[1])) * factor > 256)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) scores[i] -= base[i / 2 % 2];
      base[0] = base[1] = 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      base[half] = fmaf(base[half], -factor, kMaxOffset<T>);
      row_sum[half] *= row_scale[half];
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      scores[i] = device::fast_exp2(fmaf(scores[i], factor, base[i / 2 % 2]));
      row_sum[i / 2 % 2] += scores[i];
    }
  }

  __device__ bool needs_rescale() const { return __any_sync(~0U, row_scale[0] != 1 || row_scale[1] != 1); }
  __device__ void rescale() {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out[i] *= row_scale[i / 2 % 2];
  }

  /// Stores the result of the queries from `top` on, or their partial sums.
  template <class Staged>
  __device__ void store(const Tiled& job, const Partials& partials, const Item& item, int top,
                        Staged staged) const {
    const Attention& call = job.call;
    if (top >= call.queries) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowState state{row_max[half], row_sum[half]};
      state.sum += __shfl_xor_sync(~0U, state.sum, 1);
      state.sum += __shfl_xor_sync(~0U, state.sum, 2);
      const bool sees_key = __ballot_sync(~0U, seen[half]) >> (threadIdx.x & 28) & 15;
      if (!sees_key) state.sum = -1;
      const int query = top + threadIdx.x % 32 / 4 + 8 * half;
      if (job.schedule.splits == 1) {
        staged.put(out, half, __fdividef(1, state.sum), sees_key);
        if (query < call.queries && threadIdx.x % 4 == 0)
          store_lse<T>(job, item.batch, item.head, query, state);
      } else if (query < call.queries) {
        const int64_t row = (item.batch * call.heads + item.head) * call.queries + query;
        store_partial(partials, row * job.schedule.splits + item.split, static_cast<int>(call.value_dim),
                      half, state);
      }
    }
    if (job.schedule.splits == 1)
      staged.store(call.out.row<T>(item.batch, item.head, 0), call.out.row_stride, top, call.queries,
                   call.value_dim);
  }

 private:
  __device__ void store_partial(const Partials& partials, int64_t place, int columns, int half,
                                RowState state) const {
    if (threadIdx.x % 4 == 0) partials.states[place] = state;
    auto* to = reinterpret_cast<float2*>(partials.sums + place * columns) + threadIdx.x % 4;
#pragma unroll
    for (int group = 0; group < kDim / 8; ++group) {
      if (8 * group < columns) to[4 * group] = {out[4 * group + 2 * half], out[4 * group + 2 * half + 1]};
    }
  }
};

}  // namespace opsmith::attention
