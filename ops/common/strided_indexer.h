#pragma once

#include "opsmith/view.h"

namespace opsmith {

/// Maps a linear index to offsets in several tensors of one shape, in the memory order of the first.
template <int kTensors>
struct StridedIndexer {
  static constexpr int kMaxDimensions = 8;

  int rank = 0;
  int64_t shape[kMaxDimensions] = {};  ///< innermost first
  int64_t strides[kMaxDimensions][kTensors] = {};

  StridedIndexer() = default;
  /// Merges the dimensions that every tensor allows. A tensor without strides counts as broadcast.
  StridedIndexer(const Dims& sizes, const Dims (&given)[kTensors]) {
    const auto stride = [&](int tensor, int i) { return given[tensor].size() ? given[tensor][i] : 0; };
    const auto distance = [&](int i) { return given[0][i] < 0 ? -given[0][i] : given[0][i]; };
    for (Dims left = sizes;;) {
      int next = -1;
      for (int i = 0; i < left.size(); ++i) {
        if (left[i] > 1 && (next < 0 || distance(i) < distance(next))) next = i;
      }
      if (next < 0) break;
      bool merges = rank > 0;
      for (int t = 0; merges && t < kTensors; ++t)
        merges = stride(t, next) == strides[rank - 1][t] * shape[rank - 1];
      if (!merges) {
        for (int t = 0; t < kTensors; ++t) strides[rank][t] = stride(t, next);
        shape[rank++] = 1;
      }
      shape[rank - 1] *= left[next];
      left[next] = 1;
    }
    if (rank == 0) shape[rank++] = 1;
  }

  int64_t steps() const { return Dims(shape, shape + rank).product(); }

  /// Whether a tensor is made of aligned runs of `width` elements along the innermost dimension.
  bool has_runs(int tensor, int width) const {
    bool aligned = shape[0] % width == 0 && strides[0][tensor] == 1;
    for (int i = 1; i < rank; ++i) aligned &= strides[i][tensor] % width == 0;
    return aligned;
  }

  /// Makes each step cover `width` elements of the innermost dimension.
  void widen(int width) {
    shape[0] /= width;
    for (int64_t& stride : strides[0]) stride *= width;
  }

  /// Stops iterating over a dimension.
  void erase(int dimension) {
    for (int i = dimension + 1; i < rank; ++i) {
      shape[i - 1] = shape[i];
      for (int t = 0; t < kTensors; ++t) strides[i - 1][t] = strides[i][t];
    }
    --rank;
  }

  /// Each tensor's offset at a step. A 32-bit `Index` divides faster, where it can count all the steps.
  template <class Index>
  OPSMITH_HOST_DEVICE void locate(Index step, int64_t (&offsets)[kTensors]) const {
    for (int64_t& offset : offsets) offset = 0;
    for (int i = 0; i < rank; ++i) {
      const Index rest = i + 1 < rank ? step / static_cast<Index>(shape[i]) : 0;
      for (int t = 0; t < kTensors; ++t) offsets[t] += (step - rest * shape[i]) * strides[i][t];
      step = rest;
    }
  }
};

}  // namespace opsmith
