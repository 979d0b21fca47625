// Which scores of a step count, and what is added to them.
//
// A thread's scores are in an MMA's accumulator layout. Element i is in row `lane / 4 + 8 · (i / 2 % 2)` of
// its warp's 16, and in column `8 · (i / 4) + 2 · (lane % 4) + i % 2`.
#pragma once

#include "steps.h"

namespace opsmith::attention {

/// A thread's part of one step's mask. Making it starts the loads, so do that before waiting for the scores.
template <int kWidth, bool kByKey>
class StepMask {
 public:
  /// `row` is the first of the thread's two.
  __device__ StepMask(const Tiled& job, const Step& step, int length, int row)
      : job_(job), step_(step), row_(row) {
    if (!(step.flags & Step::kPartial)) return;
    const Band band = kByKey ? job.call.band(length).transposed() : job.call.band(length);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + 8 * half;
      if (step.flags & MaskTile::kBits)
        words_[half] =
            job.mask.bits[int64_t{step.number} * kMaskWords + own % kMaskTile * 4 + threadIdx.x % 4];
      in_band_[half] =
          own < 0 || own >= band.rows ? 0 : bits_before(band.end(own)) & ~bits_before(band.first(own));
    }
  }

  /// A bit for each of the thread's columns in one of its rows.
  __device__ uint32_t visible(int half) const {
    return in_band_[half] & words_[half] >> (step_.column & (kMaskTile - kWidth)) / 4;
  }

  /// Leaves scores that still need `Tiled::exponent_scale`.
  __device__ void add_biases(float (&scores)[kWidth / 2]) const {
    if (!job_.scales_first) return;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) scores[i] *= job_.scale;
    if (!(step_.flags & MaskTile::kBiases)) return;
    const float4* biases =
        job_.mask.biases + int64_t{step_.number} * kMaskBiases +
        ((row_ & (kMaskTile - 16)) * 32 + (step_.column & (kMaskTile - kWidth)) * 4 + threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 four = biases[32 * i];
      scores[4 * i] += four.x, scores[4 * i + 1] += four.y, scores[4 * i + 2] += four.z,
          scores[4 * i + 3] += four.w;
    }
  }

  __device__ void hide(float (&scores)[kWidth / 2], float hidden) const {
    if (!(step_.flags & Step::kPartial)) return;
    const uint32_t seen[2] = {visible(0), visible(1)};
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (!(seen[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = hidden;
    }
  }

 private:
  __device__ uint32_t bits_before(int column) const {
    const int within = min(max(column - step_.column, 0), kWidth);
    const int count = within / 8 * 2 + min(max(within % 8 - 2 * static_cast<int>(threadIdx.x % 4), 0), 2);
    return __funnelshift_lc(~0U, 0, count);
  }

  const Tiled& job_;
  const Step& step_;
  int row_;
  uint32_t in_band_[2] = {~0U, ~0U}, words_[2] = {~0U, ~0U};
};

}  // namespace opsmith::attention
