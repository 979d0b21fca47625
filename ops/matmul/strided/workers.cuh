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
      : k_step(layout.column_pitch() * static_cast<int>(sizeof(T))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      offsets[i] = (origin + min(first + i * step, rows - 1) * layout.row_pitch()) * sizeof(T);
  }

  template <class Value = T>
  __device__ Value at(const char* stage, int row, int k) const {
    return *reinterpret_cast<const Value*>(stage + k * k_step + offsets[row]);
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

  __device__ void multiply(const char* stage, int part, int parts, int depth) {
    int k = part * kStep;
#pragma unroll(kM* kN > 4 ? 1 : 2)
    for (; k + kStep <= depth; k += parts * kStep) step<false>(stage, k, depth);
    if (k < depth) step<true>(stage, k, depth);
  }

  __device__ int row(const Parameters& /*p*/, int i) const { return row_ + 8 * i; }
  __device__ int column(const Parameters& /*p*/, int j) const {
    return column_ + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
  }
  __device__ float sum(int i, int j) const { return mma_.sum(i / 2, j / 2, i % 2 * 2 + j % 2); }

 private:
  static constexpr int kStep = 32 / sizeof(T);

  template <bool kIsLast>
  __device__ void step(const char* stage, int first_k, int depth) {
    const auto word = [&](const auto& rows, int row, int half) {
      const auto term = [&](int k) -> uint32_t {
        using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
        return !kIsLast || k < depth ? rows.template at<Bits>(stage, row, k) : 0;
      };
      const int k = first_k + half * kStep / 2 + threadIdx.x % 4;
      return sizeof(T) == 2 ? __byte_perm(term(k), term(k + 4), 0x5410) : term(k);
    };
    uint32_t a[kM][4];
    uint32_t b[kN][2];
#pragma unroll
    for (int i = 0; i < 4 * kM; ++i) a[i / 4][i % 4] = word(a_, i / 4 * 2 + i % 2, i / 2 % 2);
#pragma unroll
    for (int j = 0; j < 2 * kN; ++j) b[j / 2][j % 2] = word(b_, j / 2, j % 2);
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
  __device__ void multiply(const char* stage, int part, int parts, int depth) {
    float partial[kM][kN] = {};
#pragma unroll(kSums > 4 ? 2 : 4)
    for (int k = part; k < depth; k += parts) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        float& sum = partial[i / kN][i % kN];
        sum = fmaf(static_cast<float>(a_.at(stage, i / kN, k)), static_cast<float>(b_.at(stage, i % kN, k)),
                   sum);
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
