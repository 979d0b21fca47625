// What happens to a product's sums while they are still in registers.
#pragma once

#include "opsmith/device/activation.cuh"
#include "opsmith/device/hopper_parameters.h"
#include "opsmith/device/launch.h"

namespace opsmith::device {

/// The 16 rows that one warp holds of a piece of a tile, laid out as in Accumulators.
template <int kColumns>
struct Fragment {
  static constexpr int kGroups = kColumns / 8;

  float* values;
  BatchIndex batch;
  int first_row;
  int first_column;
  int rows;  ///< of the whole output
  int columns;

  __device__ int lane() const { return threadIdx.x % 32; }
  __device__ int row(int half) const { return first_row + lane() / 4 + 8 * half; }
  __device__ int column(int group) const { return first_column + 8 * group + 2 * (lane() % 4); }
  __device__ bool inside() const { return first_row < rows && first_column < columns; }

  __device__ Fragment moved(float* other_values, int down, int right) const {
    return {other_values, batch, first_row + down, first_column + right, rows, columns};
  }

  /// Sets each value to `function(value, element)`, for an operand with one element for each row.
  template <class Function>
  __device__ void combine_by_row(const MatrixView& operand, const Function& function) const {
    const float by_half[] = {operand.load<float>(batch, min(row(0), rows - 1), 0),
                             operand.load<float>(batch, min(row(1), rows - 1), 0)};
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) values[i] = function(values[i], by_half[i / 2 % 2]);
  }

  /// The same for an operand with one element for each column.
  template <class Function>
  __device__ void combine_by_column(const MatrixView& operand, const Function& function) const {
    // The lanes share the loads and trade by shuffle, so the dtype is looked at once for 32 columns.
    float held[(kColumns + 31) / 32];
    load_columns(operand, held);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float element = __shfl_sync(~0u, held[group / 4], group % 4 * 8 + lane() % 4 * 2 + e);
        values[4 * group + e] = function(values[4 * group + e], element);
        values[4 * group + 2 + e] = function(values[4 * group + 2 + e], element);
      }
    }
  }

  /// Adds `factor` times an operand: a vector, or a row-major matrix whose pairs of columns are aligned.
  __device__ void add(const MatrixView& operand, float factor) const {
    const auto add_element = [=](float value, float element) { return fmaf(factor, element, value); };
    if (operand.column_stride == 0) {
      combine_by_row(operand, add_element);
    } else if (operand.row_stride == 0) {
      combine_by_column(operand, add_element);
    } else if (operand.dtype == DType::float32) {
      add_pairs<float, float2>(operand, factor, [](float2 pair) { return pair; });
    } else if (operand.dtype == DType::bfloat16) {
      add_pairs<uint16_t, uint32_t>(operand, factor, [](uint32_t pair) {
        return float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
      });
    } else {
      add_pairs<uint16_t, uint32_t>(operand, factor, [](uint32_t pair) {
        return __half22float2(reinterpret_cast<const __half2&>(pair));
      });
    }
  }

  /// Asks the caches for `width` columns of an operand that `add` will read once the product is done.
  __device__ void prefetch(const MatrixView& operand, int width) const {
    if (!operand.data || operand.column_stride != 1) return;
    const int size = operand.dtype == DType::float32 ? 4 : 2;
    const int my_row = first_row + lane() / 2;
    const char* start =
        static_cast<const char*>(operand.data) + operand.offset(batch, my_row, first_column) * size;
    const int bytes = my_row < rows ? min(width, columns - first_column) * size : 0;
    if (operand.row_stride == 0) {
      if (32 * lane() < bytes) asm volatile("prefetch.global.L1 [%0];" ::"l"(start + 32 * lane()));
      return;
    }
#pragma unroll 1
    for (int at = lane() % 2 * 128; at < bytes; at += 256) prefetch_to_l2(start + at);
  }

 private:
  template <int kCount>
  __device__ void load_columns(const MatrixView& operand, float (&held)[kCount]) const {
    const auto load = [&]<class T>(const T* vector) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        held[i] = static_cast<float>(
            vector[min(first_column + 32 * i + lane(), columns - 1) * operand.column_stride]);
      }
    };
    if (operand.dtype == DType::float32) return load(operand.at<float>(batch));
    if (operand.dtype == DType::bfloat16) return load(operand.at<__nv_bfloat16>(batch));
    load(operand.at<__half>(batch));
  }

  template <class T, class Pair, class Widen>
  __device__ void add_pairs(const MatrixView& operand, float factor, const Widen& widen) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* pairs =
          reinterpret_cast<const Pair*>(operand.at<T>(batch, min(row(half), rows - 1), column(0)));
      const int columns_left = columns - column(0);
      if (sizeof(Pair) > 4) __syncwarp();  // bounds the loads in flight, and so their registers
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float2 pair = widen(8 * group < columns_left ? pairs[4 * group] : Pair{});
        float* two = values + 4 * group + 2 * half;
        two[0] = fmaf(factor, pair.x, two[0]);
        two[1] = fmaf(factor, pair.y, two[1]);
      }
    }
  }
};

/// The functor of a GEMM that has none of its own. See opsmith/device/fused_gemm.cuh.
struct NoFunctor {};

/// Applies a GemmCall's scales, addend, activation, gate and residual, and then the functor. For a gated
/// product, `load_up` fills an array with the sums that the activated ones are multiplied by.
template <bool kScaled, bool kMayBeGated, int kColumns, class LoadUp, class Functor>
__device__ void apply_epilogue(const HopperParameters& p, const Fragment<kColumns>& fragment,
                               const LoadUp& load_up, const Functor& functor) {
  constexpr int kCount = kColumns / 2;
  const GemmCall& call = p.call;
  float* values = fragment.values;
  if (p.alpha != 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= p.alpha;
  }
  if (kScaled && call.scale_a.data) {
    const auto scale = [](float value, float factor) { return value * factor; };
    fragment.combine_by_row(call.scale_a, scale);
    fragment.combine_by_column(call.scale_b, scale);
  }
  if (call.addend.data) fragment.add(call.addend, p.beta);
  if (!kScaled && call.activation != Activation::none) {
    activate_registers<kCount>(call.activation, values);
    if (kMayBeGated && call.gated) {
      float up[kCount];
      load_up(up);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= up[i];
    }
  }
  if (call.residual.data) fragment.add(call.residual, 1);
  if constexpr (!std::is_same_v<Functor, NoFunctor>) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Values beyond the edge are never stored, so the functor sees them at a position that exists.
      values[i] = functor(values[i], min(fragment.row(i / 2 % 2), fragment.rows - 1),
                          min(fragment.column(i / 4) + i % 2, fragment.columns - 1));
    }
  }
}

}  // namespace opsmith::device
