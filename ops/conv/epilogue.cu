#include <algorithm>

#include "opsmith/cuda/launch.h"
#include "opsmith/device/fast_math.cuh"
#include "opsmith/element.h"
#include "passes.h"

namespace opsmith::conv {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;
enum Tensor : uint8_t { kY, kSums, kByChannel, kResidual };

/// The values are of one channel if `stride` is 0, and otherwise of consecutive ones.
template <class A, int kWidth>
__device__ void apply_affine(const A* first, int64_t channels, int64_t stride, A (&values)[kWidth]) {
  if (stride == 0) {
    const auto affine = Affine<A>::load(first, channels, 0);
#pragma unroll
    for (A& value : values) value = affine(value);
    return;
  }
  using Row = device::Vector<A, kWidth>;
  const auto [biases, scales, shifts] = Affine<Row>::load(first, channels / kWidth, 0);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    values[i] = Affine<A>{biases.values[i], scales.values[i], shifts.values[i]}(values[i]);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    conv_epilogue(const __grid_constant__ StridedIndexer<4> indexer, int64_t steps, Activation activation,
                  const T* sums, const T* bias, const Accumulator<T>* affine, int64_t channels,
                  const T* residual, T* y) {
  using A = Accumulator<T>;
  using Values = device::Vector<T, kWidth>;
  const int64_t channel_stride = indexer.strides[0][kByChannel] / kWidth;
  device::pdl_wait();
  for (int64_t step = int64_t{blockIdx.x} * kThreads + threadIdx.x; step < steps;
       step += int64_t{gridDim.x} * kThreads) {
    int64_t offsets[4];
    indexer.locate(step, offsets);
    Values run = *reinterpret_cast<const Values*>(sums + offsets[kSums]);
    Values added{};
    if (residual) added = *reinterpret_cast<const Values*>(residual + offsets[kResidual]);
    A values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = static_cast<A>(run.values[i]);
      if (bias) values[i] += static_cast<A>(bias[offsets[kByChannel] + i * channel_stride]);
    }
    if (affine) apply_affine(affine + offsets[kByChannel], channels, channel_stride, values);
    if constexpr (sizeof(T) == 2) device::activate_registers<kWidth>(activation, values);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (std::is_floating_point_v<T>) values[i] = activate(activation, values[i]);
      run.values[i] = static_cast<T>(values[i] + static_cast<A>(added.values[i]));
    }
    *reinterpret_cast<Values*>(y + offsets[kY]) = run;
  }
}

}  // namespace

Epilogue::Epilogue(const Convolution& conv, const Layout& sums, bool by_channel)
    : by_channel_(!by_channel   ? Operand()
                  : conv.affine ? conv.affine
                                : conv.bias),
      residual_(conv.residual),
      indexer_(sums.shape, {conv.y.strides, sums.strides, by_channel_.strides, residual_.strides}),
      dtype_(sums.dtype),
      activation_(conv.activation),
      scaled_(by_channel && conv.affine) {
  const int width = kMaxAlignment / size_of(dtype_);
  const auto has_runs = [&](Tensor tensor, const Layout& layout) {
    return layout.alignment == kMaxAlignment && indexer_.has_runs(tensor, width);
  };
  vectorized_ = has_runs(kY, conv.y) && has_runs(kSums, sums) &&
                (!residual_ || has_runs(kResidual, residual_)) &&
                (!scaled_ || indexer_.strides[0][kByChannel] == 0 || has_runs(kByChannel, by_channel_));
  if (vectorized_) indexer_.widen(width);
}

void Epilogue::run(const Context& context, const Call& call, const void* sums) const {
  const int64_t steps = indexer_.steps();
  const void* bias = scaled_ ? nullptr : by_channel_.data(call);
  const void* affine = scaled_ ? by_channel_.data(call) : nullptr;
  const int64_t channels = scaled_ ? by_channel_.shape[1] : 0;
  visit(dtype_, [&]<class T>(std::type_identity<T>) {
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 2 || std::is_same_v<T, int32_t>) {
      const auto kernel = vectorized_ ? conv_epilogue<T, kMaxAlignment / sizeof(T)> : conv_epilogue<T, 1>;
      device::launch(context, {std::min(ceil_div(steps, kThreads), kMaxBlocks), kThreads}, kernel, indexer_,
                     steps, activation_, static_cast<const T*>(sums), static_cast<const T*>(bias),
                     static_cast<const Accumulator<T>*>(affine), channels,
                     static_cast<const T*>(residual_.data(call)), call["out"].as<T>());
    }
  });
}

}  // namespace opsmith::conv
