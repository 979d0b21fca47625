#pragma once

#include "opsmith/device/fragment.cuh"

namespace opsmith::device {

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
