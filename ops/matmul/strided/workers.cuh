// The two ways in which `cuda.strided` multiplies tiles that lie in shared memory with any pitches.
#pragma once

#include "../../common/warp_mma.cuh"
#include "parameters.h"

namespace opsmith::strided {

/// A worker's place in its block. Workers of different `part` share the same sums, and split K.
struct Place {
  int matrix, part, row, column;
};

/// The byte offsets of a worker's rows of one operand, and the step along K.
template <class T, int kCount>
struct Rows {
  /// Rows past the tile's edge repeat its last one, and their sums are never stored.
  __device__ Rows(const TileLayout& layout, int origin, int first, int step, int rows)
      : k_step(kept<int>(layout.column_pitch() * sizeof(T))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      offsets[i] = kept<int>((origin + min(first + i * step, rows - 1) * layout.row_pitch()) * sizeof(T));
  }

  /// The offset of term k in the stage that begins at `stage`.
  __device__ int term(int stage, int k) const { return kept(stage + k * k_step); }
  template <class Value = T>
  __device__ Value at(const char* shared, int term, int row) const {
    return *reinterpret_cast<const Value*>(shared + (term + offsets[row]));
  }

  int offsets[kCount];
  int k_step;
};

/// Any order of K serves if both operands use it, so lane t of a quad reads terms t, t + 4 and so on.
template <class T, int kM, int kN, bool kSplit>
class WarpWorker {
 public:
  using Element = T;
  static constexpr int kThreads = 32;
  static constexpr int kRows = 2 * kM, kColumns = 2 * kN;  ///< of each thread
  static constexpr int kSums = kM * kN * (kSplit ? 8 : 4);

  __device__ WarpWorker(const Parameters& p, Place place, int a_origin, int b_origin, int rows, int columns)
      : row_(16 * kM * place.row + threadIdx.x % 32 / 4),
        column_(8 * kN * place.column),
        a_(p.a, a_origin, row_, 8, rows),
        b_(p.b, b_origin, column_ + threadIdx.x % 32 / 4, 8, columns) {}

  __device__ void multiply(const char* shared, int stage, int part, int parts, int depth) {
    int k = part * kStep;
#pragma unroll(kM* kN > 4 ? 1 : 2)
    for (; k + kStep <= depth; k += parts * kStep) step<false>(shared, stage, k, depth);
    if (k < depth) step<true>(shared, stage, k, depth);
  }

  __device__ int row(const Parameters& /*p*/, int i) const { return row_ + 8 * i; }
  __device__ int column(const Parameters& /*p*/, int j) const {
    return column_ + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
  }
  __device__ float sum(int i, int j) const { return mma_.sum(i / 2, j / 2, i % 2 * 2 + j % 2); }

 private:
  static constexpr int kStep = 32 / sizeof(T);

  template <bool kIsLast>
  __device__ void step(const char* shared, int stage, int first_k, int depth) {
    uint32_t a[kM][4];
    uint32_t b[kN][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int k = first_k + half * kStep / 2 + threadIdx.x % 4;
      const uint32_t mask = !kIsLast || k + (sizeof(T) == 2 ? 4 : 0) < depth ? ~0U : k < depth ? 0xffff : 0;
      const auto words_of = [&](const auto& rows) {
        const int low = rows.term(stage, kIsLast ? min(k, depth - 1) : k);
        const int high = sizeof(T) == 2 ? rows.term(stage, kIsLast ? min(k + 4, depth - 1) : k + 4) : 0;
        return [&rows, shared, low, high, mask](int row) {
          if constexpr (sizeof(T) == 4) return mask & rows.template at<uint32_t>(shared, low, row);
          return mask & __byte_perm(rows.template at<uint16_t>(shared, low, row),
                                    rows.template at<uint16_t>(shared, high, row), 0x5410);
        };
      };
      const auto a_word = words_of(a_);
      const auto b_word = words_of(b_);
#pragma unroll
      for (int i = 0; i < 2 * kM; ++i) a[i / 2][2 * half + i % 2] = a_word(i);
#pragma unroll
      for (int j = 0; j < kN; ++j) b[j][half] = b_word(j);
    }
    mma_.add(a, b);
  }

  int row_, column_;
  Rows<T, 2 * kM> a_;
  Rows<T, kN> b_;
  WarpMma<T, kM, kN, kSplit> mma_;
};

/// Threads interleave their rows and columns, so that neighbours read neighbouring ones.
template <class T, int kM, int kN>
class ThreadWorker {
 public:
  using Element = T;
  static constexpr int kThreads = 1;
  static constexpr int kRows = kM, kColumns = kN;
  static constexpr int kSums = kM * kN;

  __device__ ThreadWorker(const Parameters& p, Place place, int a_origin, int b_origin, int rows, int columns)
      : row_(place.row),
        column_(place.column),
        a_(p.a, a_origin, row_, p.down.value(), rows),
        b_(p.b, b_origin, column_, p.across.value(), columns) {}

  /// Each stage is summed on its own first, which keeps long sums accurate.
  __device__ void multiply(const char* shared, int stage, int part, int parts, int depth) {
    float partial[kM][kN] = {};
#pragma unroll(kSums > 4 ? 2 : 4)
    for (int k = part; k < depth; k += parts) {
      const int a_term = a_.term(stage, k);
      const int b_term = b_.term(stage, k);
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        float& sum = partial[i / kN][i % kN];
        sum = fmaf(static_cast<float>(a_.at(shared, a_term, i / kN)),
                   static_cast<float>(b_.at(shared, b_term, i % kN)), sum);
      }
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] += partial[i / kN][i % kN];
  }

  __device__ int row(const Parameters& p, int i) const { return row_ + i * p.down.value(); }
  __device__ int column(const Parameters& p, int j) const { return column_ + j * p.across.value(); }
  __device__ float sum(int i, int j) const { return sums_[i * kN + j]; }

 private:
  int row_, column_;
  Rows<T, kM> a_;
  Rows<T, kN> b_;
  float sums_[kSums] = {};
};

}  // namespace opsmith::strided
