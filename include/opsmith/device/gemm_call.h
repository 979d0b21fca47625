// One run of a Gemm: its sizes, addresses and scalars, as a plain value that a device kernel can take.
#pragma once

#include "opsmith/device/activation.h"
#include "opsmith/device/element.h"

namespace opsmith {

/// A matrix's index in a two-dimensional batch.
struct BatchIndex {
  int64_t outer = 0;
  int64_t inner = 0;
};

struct MatrixView {
  void* data = nullptr;  ///< null if the operand is absent
  DType dtype = DType::float32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  BatchIndex batch_strides;

  OPSMITH_HOST_DEVICE int64_t offset(BatchIndex batch, int64_t row = 0, int64_t column = 0) const {
    return batch.outer * batch_strides.outer + batch.inner * batch_strides.inner + row * row_stride +
           column * column_stride;
  }
  template <class T>
  OPSMITH_HOST_DEVICE T* at(BatchIndex batch, int64_t row = 0, int64_t column = 0) const {
    return static_cast<T*>(data) + offset(batch, row, column);
  }
  template <class A>
  OPSMITH_HOST_DEVICE A load(BatchIndex batch, int64_t row, int64_t column) const {
    return load_as<A>(data, dtype, offset(batch, row, column));
  }
};

struct GemmCall {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;
  int64_t inner_batches = 1;
  MatrixView a, b, up, scale_a, scale_b, addend, residual, out;
  Scalar alpha{1, 0};
  Scalar beta{1, 0};
  Activation activation = Activation::none;
  bool gated = false;  ///< `up` has no address when k is 0

  OPSMITH_HOST_DEVICE BatchIndex batch(int64_t index) const {
    if (batches == inner_batches) return {0, index};
    return {index / inner_batches, index % inner_batches};
  }

  /// Applies the epilogue to one element and stores it. `acc` is from a·b, and `up_acc` from a·up.
  template <class A>
  OPSMITH_HOST_DEVICE void finish(BatchIndex batch, int64_t row, int64_t column, A acc,
                                  A up_acc = A{}) const {
    if constexpr (std::is_same_v<A, uint32_t>) {
      // A scaled int8 product is summed exactly, then finished as floats.
      if (scale_a.data) return finish(batch, row, column, static_cast<float>(static_cast<int32_t>(acc)));
    }
    A value = scale(alpha, acc);
    if constexpr (std::is_floating_point_v<A>) {
      if (scale_a.data) value *= scale_a.load<A>(batch, row, column) * scale_b.load<A>(batch, row, column);
    }
    if (addend.data) value = value + scale(beta, addend.load<A>(batch, row, column));
    if constexpr (std::is_floating_point_v<A>) {
      value = activate(activation, value);
      if (gated) value *= up_acc;
    }
    if (residual.data) value = value + residual.load<A>(batch, row, column);
    store_as(out.data, out.dtype, out.offset(batch, row, column), value);
  }

 private:
  template <class A>
  OPSMITH_HOST_DEVICE static A scale(Scalar factor, A value) {
    if constexpr (kIsComplex<A>) {
      using Real = typename A::Real;
      // Multiplying by 1 + 0i would turn an infinite part into NaN.
      if (factor.real == 1 && factor.imag == 0) return value;
      return A{static_cast<Real>(factor.real), static_cast<Real>(factor.imag)} * value;
    } else if constexpr (std::is_integral_v<A>) {
      return static_cast<A>(static_cast<int64_t>(factor.real)) * value;
    } else {
      return static_cast<A>(factor.real) * value;
    }
  }
};

}  // namespace opsmith
