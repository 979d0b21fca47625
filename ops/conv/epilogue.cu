#include <algorithm>

#include "opsmith/device/activation.cuh"
#include "opsmith/device/launch.h"
#include "opsmith/device/vector.h"
#include "opsmith/element.h"
#include "passes.h"

namespace opsmith::conv {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 20;
enum Tensor : uint8_t { kY, kSums, kBias, kResidual };

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    conv_epilogue(const __grid_constant__ Walk<4> walk, int64_t steps, Activation activation, const T* sums,
                  const T* bias, const T* residual, T* y) {
  using A = Accumulator<T>;
  using Values = device::Vector<T, kWidth>;
  const int64_t bias_stride = walk.strides[0][kBias] / kWidth;
  device::await_previous_kernel();
  for (int64_t step = int64_t{blockIdx.x} * kThreads + threadIdx.x; step < steps;
       step += int64_t{gridDim.x} * kThreads) {
    int64_t offsets[4];
    walk.locate(step, offsets);
    Values run = *reinterpret_cast<const Values*>(sums + offsets[kSums]);
    Values added{};
    if (residual) added = *reinterpret_cast<const Values*>(residual + offsets[kResidual]);
    A values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = static_cast<A>(run.values[i]);
      if (bias) values[i] += static_cast<A>(bias[offsets[kBias] + i * bias_stride]);
    }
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

Epilogue::Epilogue(const Convolution& conv, const Layout& sums, bool adds_bias)
    : walk_(sums.shape,
            {conv.y.strides, sums.strides, adds_bias ? conv.bias.strides : Dims{}, conv.residual.strides}),
      dtype_(sums.dtype),
      activation_(conv.activation) {
  const int width = kMaxAlignment / size_of(dtype_);
  const auto has_runs = [&](Tensor tensor, const Layout& layout) {
    return layout.alignment == kMaxAlignment && walk_.has_runs(tensor, width);
  };
  vectorized_ =
      has_runs(kY, conv.y) && has_runs(kSums, sums) && (!conv.residual || has_runs(kResidual, conv.residual));
  if (vectorized_) walk_.widen(width);
}

void Epilogue::run(const Context& context, const void* sums, const void* bias, const void* residual,
                   void* y) const {
  const int64_t steps = walk_.steps();
  visit(dtype_, [&]<class T>(std::type_identity<T>) {
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 2 || std::is_same_v<T, int32_t>) {
      const auto kernel = vectorized_ ? conv_epilogue<T, kMaxAlignment / sizeof(T)> : conv_epilogue<T, 1>;
      device::launch(context, {std::min(ceil_div(steps, kThreads), kMostBlocks), kThreads}, kernel, walk_,
                     steps, activation_, static_cast<const T*>(sums), static_cast<const T*>(bias),
                     static_cast<const T*>(residual), static_cast<T*>(y));
    }
  });
}

}  // namespace opsmith::conv
