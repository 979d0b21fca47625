// The epilogue of the portable kernels, whose threads each hold a few adjacent accumulators of one row.
#pragma once

#include "opsmith/device/fast_math.cuh"
#include "opsmith/device/gemm_call.h"
#include "opsmith/device/vector.h"

namespace opsmith::device {

/// Element `index` as a float. A bfloat16 takes one integer instruction, wherever it lies in its word.
template <class T, int kWidth>
__device__ float widen(const Vector<T, kWidth>& vector, int index) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const uint32_t pair = reinterpret_cast<const uint32_t*>(vector.values)[index / 2];
    return __uint_as_float(index % 2 ? pair & 0xffff0000 : pair << 16);
  } else {
    return static_cast<float>(vector.values[index]);
  }
}

/// Calls `function` with a pointer to an element of a float32, bfloat16 or float16 matrix.
template <class Function>
__device__ void with_element(const MatrixView& matrix, BatchIndex batch, int64_t row, int64_t column,
                             const Function& function) {
  if (matrix.dtype == DType::float32) return function(matrix.at<float>(batch, row, column));
  if (matrix.dtype == DType::bfloat16) return function(matrix.at<__nv_bfloat16>(batch, row, column));
  function(matrix.at<__half>(batch, row, column));
}

/// Applies the epilogue to `kWidth` accumulators, and stores them. `row_store_for` makes one on the host.
template <int kWidth>
class RowStore {
 public:
  using Acc = Vector<float, kWidth>;

  RowStore() = default;  // handles any output layout
  OPSMITH_HOST_DEVICE RowStore(bool vectors, bool bare) : vectors_(vectors), bare_(bare) {}

  /// Whether the accumulators are only rounded and written as vectors.
  OPSMITH_HOST_DEVICE bool bare() const { return bare_; }
  __device__ bool vectors() const { return vectors_; }

  /// Stores the elements from (row, column) on, skipping any that are out of bounds.
  __device__ void operator()(const GemmCall& call, BatchIndex batch, int64_t row, int64_t column,
                             const Acc& acc) const {
    if (row >= call.m || column >= call.n) return;
    if (bare_) return store_vector(call.out, batch, row, column, acc);
    finish(call, vectors_, batch, row, column, acc);
  }

  /// Rounds and stores without an epilogue. It requires `vectors()`.
  static __device__ void store_vector(const MatrixView& out, BatchIndex batch, int64_t row, int64_t column,
                                      const Acc& acc) {
    with_element(out, batch, row, column, [&]<class T>(T* first) {
      Vector<T, kWidth> rounded;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) rounded.values[i] = static_cast<T>(acc.values[i]);
      *reinterpret_cast<Vector<T, kWidth>*>(first) = rounded;
    });
  }

 private:
  /// This isn't inlined, because it is long and its callers are unrolled.
  static __device__ __noinline__ void finish(const GemmCall& call, bool vectors, BatchIndex batch,
                                             int64_t row, int64_t column, Acc acc) {
    const int last = static_cast<int>(min(int64_t{kWidth}, call.n - column)) - 1;
    const auto add = [&](const MatrixView& operand, float factor) {
      if (!operand.data) return;
      with_element(operand, batch, row, column, [&](const auto* first) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          acc.values[i] += factor * static_cast<float>(first[min(i, last) * operand.column_stride]);
      });
    };
#pragma unroll
    for (float& sum : acc.values) sum *= static_cast<float>(call.alpha.real);
    add(call.addend, static_cast<float>(call.beta.real));
    if (call.out.dtype != DType::float32) {
      activate_registers<kWidth>(call.activation, acc.values);
    } else if (call.activation != Activation::none) {
#pragma unroll
      for (float& sum : acc.values) sum = activate_exactly(call.activation, sum);
    }
    add(call.residual, 1);
    if (vectors) return store_vector(call.out, batch, row, column, acc);
    with_element(call.out, batch, row, column, [&]<class T>(T* first) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i <= last) first[i * call.out.column_stride] = static_cast<T>(acc.values[i]);
      }
    });
  }

  static __device__ __noinline__ float activate_exactly(Activation activation, float x) {
    return activate(activation, x);
  }

  bool vectors_ = false;
  bool bare_ = false;
};

}  // namespace opsmith::device
