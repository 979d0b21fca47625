// One call of spmm, as the host or device code of a format sees it.
#pragma once

#include <cmath>

#include "opsmith/element.h"
#include "opsmith/problem.h"

namespace opsmith::sparse {

enum class Reduce : uint8_t { sum, mean, max, min };
Reduce reduce_of(const Arguments& arguments);

/// A matrix with any strides, in elements.
struct Dense {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  static Dense of(const TensorView& view) { return {view.data, view.strides[0], view.strides[1]}; }
  Dense transposed() const { return {data, column_stride, row_stride}; }

  template <class T>
  OPSMITH_HOST_DEVICE T& at(int64_t row, int64_t column) const {
    return static_cast<T*>(data)[row * row_stride + column * column_stride];
  }
};

/// Where a part's result goes: output row r, or row ~r of the partial results if it is negative.
using Destination = int32_t;
inline constexpr Destination kNowhere = INT32_MIN;

struct Product {
  explicit Product(const Call& call);

  DType dtype;
  Reduce reduce;
  int64_t width;  ///< the columns of x and of the output
  const void* values;
  int64_t value_stride;
  Dense x;
  Dense out;
  bool out_vectors;  ///< whether the output's rows are whole, aligned 16-byte vectors
  const int32_t* indptr;
  void* partials = nullptr;                   ///< rows of `width` accumulators
  const Destination* destinations = nullptr;  ///< one for each of the running part's `rows`

  template <class T>
  OPSMITH_HOST_DEVICE T value(int64_t position) const {
    return static_cast<const T*>(values)[position * value_stride];
  }
  /// The product of one entry with one feature of x. `position` is the entry's index in the values.
  template <class T>
  OPSMITH_HOST_DEVICE Accumulator<T> term(int64_t position, int64_t column, int64_t feature) const {
    return static_cast<Accumulator<T>>(value<T>(position)) *
           static_cast<Accumulator<T>>(x.at<T>(column, feature));
  }

  OPSMITH_HOST_DEVICE bool sums() const { return reduce <= Reduce::mean; }
  /// The identity of the reduction.
  template <class A>
  OPSMITH_HOST_DEVICE A identity() const {
    return sums() ? 0 : reduce == Reduce::max ? -INFINITY : INFINITY;
  }
  /// A NaN on either side gives NaN.
  template <class A>
  OPSMITH_HOST_DEVICE A combine(A total, A term) const {
    if (sums()) return total + term;
    return (reduce == Reduce::max ? term > total : term < total) || term != term ? term : total;
  }
  /// Turns a row's reduced value into its output: it divides a mean, and gives 0 for an empty row.
  template <class A>
  OPSMITH_HOST_DEVICE A finish(int32_t row, A total) const {
    if (reduce == Reduce::sum) return total;
    const int32_t count = indptr[row + 1] - indptr[row];
    return count == 0 ? 0 : reduce == Reduce::mean ? total / count : total;
  }

  template <class T>
  OPSMITH_HOST_DEVICE void store(Destination destination, int64_t feature, Accumulator<T> total) const {
    if (destination >= 0) {
      out.at<T>(destination, feature) = static_cast<T>(finish(destination, total));
    } else if (destination != kNowhere) {
      static_cast<Accumulator<T>*>(partials)[~destination * width + feature] = total;
    }
  }

#ifdef __CUDACC__
  /// Stores the features that fill 16 bytes of T. `feature` and the width must be multiples of their number.
  template <class T>
  __device__ void store_vector(Destination destination, int64_t feature, const Accumulator<T>* totals) const {
    constexpr int kCount = 16 / sizeof(T);
    uint4 bits;
    if (destination >= 0 && out_vectors) {
      T elements[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) elements[i] = static_cast<T>(finish(destination, totals[i]));
      memcpy(&bits, elements, sizeof bits);
      __stcs(reinterpret_cast<uint4*>(&out.at<T>(destination, 0) + feature), bits);
    } else if (destination >= 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) store<T>(destination, feature + i, totals[i]);
    } else if (destination != kNowhere) {
      auto* first = static_cast<Accumulator<T>*>(partials) + ~destination * width + feature;
#pragma unroll
      for (int i = 0; i < kCount; i += sizeof bits / sizeof *totals) {
        memcpy(&bits, totals + i, sizeof bits);
        *reinterpret_cast<uint4*>(first + i) = bits;
      }
    }
  }
#endif
};

}  // namespace opsmith::sparse
