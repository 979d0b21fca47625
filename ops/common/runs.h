// Reads and writes a few adjacent elements of a row, on the host or a GPU, whatever their dtype.
#pragma once

#include "opsmith/device/element.h"
#include "opsmith/device/vector.h"
#include "opsmith/view.h"

namespace opsmith {

inline constexpr int kRun = 8;
template <class A>
using Run = device::Vector<A, kRun>;

/// The last two dimensions of a floating tensor. A run starts at a multiple of its length.
struct Runs {
  Runs() = default;
  explicit Runs(const TensorView& x)
      : data(x.data),
        dtype(x.dtype),
        row_stride(x.strides[-2]),
        column_stride(x.strides[-1]),
        columns(x.shape[-1]),
        vectors(has_vectors(x)) {}

  /// Whether every run is whole, aligned vectors.
  static bool has_vectors(const Layout& x) {
    bool aligned = x.alignment == kMaxAlignment && x.strides[-1] == 1 && x.shape[-1] % kRun == 0;
    for (int i = 0; i + 1 < x.rank(); ++i) aligned &= x.strides[i] * size_of(x.dtype) % kMaxAlignment == 0;
    return aligned && x.dtype != DType::float64;
  }

  OPSMITH_HOST_DEVICE int64_t across() const { return ceil_div(columns, kRun); }

  /// Given a constant, this spares each access its branches. It requires `vectors`.
  OPSMITH_HOST_DEVICE Runs known_as(DType constant) const {
    Runs known = *this;
    known.dtype = constant;
    known.vectors = true;
    return known;
  }

  template <class A>
  OPSMITH_HOST_DEVICE A element(int64_t offset) const {
    if (dtype == DType::float64) return static_cast<A>(load_as<double>(data, dtype, offset));
    return load_as<float>(data, dtype, offset);
  }

  /// Elements past the row's end are zeros. `start` is the row's offset.
  template <class A>
  OPSMITH_HOST_DEVICE Run<A> load(int64_t start, int64_t column) const {
    if (vectors && dtype == DType::bfloat16) return converted<A>(at<__nv_bfloat16>(start + column));
    if (vectors && dtype == DType::float16) return converted<A>(at<__half>(start + column));
    if (vectors) return converted<A>(at<float>(start + column));
    Run<A> run;
    for (int i = 0; i < kRun; ++i)
      run.values[i] =
          column + i < columns ? load_as<A>(data, dtype, start + (column + i) * column_stride) : 0;
    return run;
  }

  template <class A>
  OPSMITH_HOST_DEVICE void store(int64_t start, int64_t column, const Run<A>& run) const {
    if (vectors && dtype == DType::bfloat16) return put<__nv_bfloat16>(start + column, run);
    if (vectors && dtype == DType::float16) return put<__half>(start + column, run);
    if (vectors) return put<float>(start + column, run);
    for (int i = 0; i < kRun; ++i) {
      if (column + i < columns) store_as(data, dtype, start + (column + i) * column_stride, run.values[i]);
    }
  }

  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t columns = 0;
  bool vectors = false;

 private:
  template <class T>
  OPSMITH_HOST_DEVICE Run<T> at(int64_t offset) const {
    Run<T> run;
    copy(&run, static_cast<const T*>(data) + offset, sizeof run);
    return run;
  }
  template <class T, class A>
  OPSMITH_HOST_DEVICE void put(int64_t offset, const Run<A>& run) const {
    const Run<T> rounded = converted<T>(run);
    copy(static_cast<T*>(data) + offset, &rounded, sizeof rounded);
  }
  /// A GPU copies a run of 16-bit floats element by element, unless it is told that they are vectors.
  OPSMITH_HOST_DEVICE static void copy(void* to, const void* from, int bytes) {
#ifdef __CUDA_ARCH__
    for (int i = 0; i < bytes / 16; ++i) static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
#else
    memcpy(to, from, bytes);
#endif
  }
  template <class To, class From>
  OPSMITH_HOST_DEVICE static Run<To> converted(const Run<From>& from) {
    Run<To> to;
    for (int i = 0; i < kRun; ++i) to.values[i] = static_cast<To>(static_cast<float>(from.values[i]));
    return to;
  }
};

}  // namespace opsmith
