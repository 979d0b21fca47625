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

/// The part of a per-row or per-column bias or scale that one warp needs for `kColumns` columns. The lanes
/// share the loads and exchange values by shuffle. Nothing waits for a load until its value is used.
template <int kColumns>
class BroadcastVector {
 public:
  /// Loads the elements for the origin's 16 rows, and for the same rows of the next slice.
  template <class Frag>
  __device__ void load_rows(const MatrixView& vector, const Frag& origin) {
    const int row = origin.first_row + origin.lane / 16 * 64 + origin.lane % 16;
    const int64_t offset = vector.offset(origin.batch, min(row, origin.rows - 1));
    bits_[0] = vector.dtype == DType::float32 ? static_cast<const uint32_t*>(vector.data)[offset]
                                              : static_cast<const uint16_t*>(vector.data)[offset];
  }

  template <class Frag>
  __device__ void load_columns(const MatrixView& vector, const Frag& origin) {
    const auto load = [&](const auto* elements) {
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        bits_[i] = elements[min(origin.first_column + 32 * i + origin.lane, origin.columns - 1) *
                            vector.column_stride];
    };
    if (vector.dtype == DType::float32) return load(vector.at<uint32_t>(origin.batch));
    load(vector.at<uint16_t>(origin.batch));
  }

  /// Sets each of a fragment's values to `function(value, element)`.
  template <class Frag, class Function>
  __device__ void combine_rows(DType dtype, int slice, const Frag& fragment, const Function& function) const {
    const int lane = slice * 16 + fragment.lane / 4;
    const float own = word(0, dtype);
    const float by_half[] = {__shfl_sync(~0u, own, lane), __shfl_sync(~0u, own, lane + 8)};
#pragma unroll
    for (int i = 0; i < 4 * Frag::kGroups; ++i)
      fragment.values[i] = function(fragment.values[i], by_half[i / 2 % 2]);
  }

  /// Does the same for a fragment that starts `first` columns after the origin.
  template <class Frag, class Function>
  __device__ void combine_columns(DType dtype, int first, const Frag& fragment,
                                  const Function& function) const {
    const float own[] = {word(first / 32, dtype), word(first / 32 + 1, dtype)};
    float* values = fragment.values;
#pragma unroll
    for (int group = 0; group < Frag::kGroups; ++group) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float element =
            __shfl_sync(~0u, own[group / 4], first % 32 + group % 4 * 8 + fragment.lane % 4 * 2 + e);
        values[4 * group + e] = function(values[4 * group + e], element);
        values[4 * group + 2 + e] = function(values[4 * group + 2 + e], element);
      }
    }
  }

 private:
  static constexpr int kWords = (kColumns + 31) / 32;

  __device__ float word(int index, DType dtype) const {
    uint32_t bits = bits_[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) bits = index == i ? bits_[i] : bits;
    return dtype == DType::float32 ? __uint_as_float(bits) : widen_pair(bits, dtype).x;
  }

  uint32_t bits_[kWords] = {};
};

}  // namespace opsmith::device
