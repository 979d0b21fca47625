// The epilogue of the portable kernels, whose threads each end up with a few neighbouring sums of one row.
#pragma once

#include "opsmith/gemm.h"

namespace opsmith::device {

/// Whether the output is the bare product, in rows that can be written `width` elements at a time.
inline bool stores_vectors(const Gemm& gemm, int width) {
  const bool bare =
      gemm.unit_alpha && !gemm.addend && !gemm.residual && !gemm.up && gemm.activation == Activation::none;
  const int bytes = width * size_of(gemm.out.dtype);
  return bare && gemm.out.row_major() && gemm.n % width == 0 &&
         gemm.out.row_alignment() >= (bytes < 16 ? bytes : 16);
}

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T values[kWidth];
};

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

/// The whole epilogue, kept out of line: it is long, and its callers are unrolled.
static __device__ __noinline__ void finish_one(const GemmCall& call, BatchIndex batch, int64_t row,
                                               int64_t column, float sum) {
  if (column < call.n) call.finish(batch, row, column, sum);
}

/// Finishes the sums from (row, column) on, leaving out those beyond the edge.
template <int kWidth>
__device__ void store_row(const GemmCall& call, bool vectors, BatchIndex batch, int64_t row, int64_t column,
                          const float (&sums)[kWidth]) {
  if (row >= call.m || column >= call.n) return;
  const auto store_as = [&]<class T>(T* out) {
    Vector<T, kWidth> rounded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) rounded.values[i] = static_cast<T>(sums[i]);
    *reinterpret_cast<Vector<T, kWidth>*>(out) = rounded;
  };
  if (!vectors) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) finish_one(call, batch, row, column + i, sums[i]);
  } else if (call.out.dtype == DType::float32) {
    store_as(call.out.at<float>(batch, row, column));
  } else if (call.out.dtype == DType::bfloat16) {
    store_as(call.out.at<__nv_bfloat16>(batch, row, column));
  } else {
    store_as(call.out.at<__half>(batch, row, column));
  }
}

}  // namespace opsmith::device
