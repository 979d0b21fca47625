#pragma once

#include "opsmith/device/gemm_call.h"

namespace opsmith::device {

/// Unpacks two 16-bit floats.
__device__ inline float2 widen_pair(uint32_t pair, DType dtype) {
  if (dtype == DType::bfloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

/// One warp's 16 rows of an epilogue subtile, laid out as in Accumulators.
template <int kColumns>
struct Fragment {
  static constexpr int kGroups = kColumns / 8;
  static constexpr int kPairs = 2 * kGroups;

  float* values;
  BatchIndex batch;
  int first_row;
  int first_column;
  int rows;  ///< of the whole output
  int columns;
  int lane;

  __device__ int row(int half) const { return first_row + lane / 4 + 8 * half; }
  __device__ int column(int group) const { return first_column + 8 * group + 2 * (lane % 4); }
  __device__ bool inside() const { return first_row < rows && first_column < columns; }

  __device__ Fragment moved(float* other_values, int down, int right) const {
    return {other_values, batch, first_row + down, first_column + right, rows, columns, lane};
  }

  /// Adds `factor` times packed 16-bit floats, which are in the same order as `values`.
  __device__ void add(const uint32_t (&pairs)[kPairs], DType dtype, float factor) const {
    const auto add_as = [&](DType known) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) add_pair(i, widen_pair(pairs[i], known), factor);
    };
    dtype == DType::bfloat16 ? add_as(DType::bfloat16) : add_as(DType::float16);
  }

  /// Reads this thread's part of a row-major matrix of 16-bit floats whose pairs of columns are aligned.
  __device__ void load(const MatrixView& matrix, uint32_t (&pairs)[kPairs]) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = load_pair<uint16_t, uint32_t>(matrix, i);
  }

  /// Adds `factor` times a float32 matrix with that layout.
  __device__ void add_floats(const MatrixView& matrix, float factor) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (i == 8) __syncwarp();  // bounds the loads in flight, and so their registers
      add_pair(i, load_pair<float, float2>(matrix, i), factor);
    }
  }

 private:
  __device__ void add_pair(int index, float2 pair, float factor) const {
    values[2 * index] = fmaf(factor, pair.x, values[2 * index]);
    values[2 * index + 1] = fmaf(factor, pair.y, values[2 * index + 1]);
  }

  template <class T, class Pair>
  __device__ Pair load_pair(const MatrixView& matrix, int index) const {
    const T* first = matrix.at<T>(batch, min(row(index % 2), rows - 1)) + column(0);
    const int right = index / 2 * 8;
    return right < columns - column(0) ? *reinterpret_cast<const Pair*>(first + right) : Pair{};
  }
};

}  // namespace opsmith::device
