#include "epilogue.h"
#include "opsmith/device/each.cuh"
#include "opsmith/device/fast_math.cuh"
#include "opsmith/device/vector.h"
#include "opsmith/element.h"

namespace opsmith {
namespace {

enum Tensor : uint8_t { kOut, kAcc, kByChannel, kResidual };

/// The values are of one channel if `stride` is 0, and otherwise of consecutive ones.
template <class A, int kWidth>
OPSMITH_HOST_DEVICE void apply_affine(const A* first, int64_t channels, int64_t stride, A (&values)[kWidth]) {
  if (stride == 0) {
    const auto affine = Affine<A>::load(first, channels, 0);
    for (A& value : values) value = affine(value);
    return;
  }
  const auto [biases, scales, shifts] = Affine<device::Vector<A, kWidth>>::load(first, channels / kWidth, 0);
  for (int i = 0; i < kWidth; ++i)
    values[i] = Affine<A>{biases.values[i], scales.values[i], shifts.values[i]}(values[i]);
}

/// 16-bit results on a GPU use the same fast activations as the GEMM's fused epilogue.
template <class T, class A, int kWidth>
OPSMITH_HOST_DEVICE void apply_activation(Activation activation, [[maybe_unused]] bool gated,
                                          A (&values)[kWidth]) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    if (gated && (activation == Activation::gelu || activation == Activation::gelu_tanh)) {
      for (A& value : values) value = device::cut_off_gelu(value);
    }
    device::activate_registers<kWidth>(activation, values);
  } else
#endif
      if constexpr (std::is_floating_point_v<A>) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (A& value : values) value = activate(activation, value);
  }
}

}  // namespace

template <EpiloguePass::Mode kMode>
struct EpiloguePass::Job {
  static constexpr bool kFlat = kMode == Mode::flat;

  EpiloguePass pass;
  Addresses at;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t step) const {
    constexpr int kWidth = kMode == Mode::scalars ? 1 : kMaxAlignment / sizeof(T);
    int64_t offsets[4] = {step * kWidth, step * kWidth};
    if constexpr (kFlat) {
      if ((step + 1) * kWidth > pass.count_) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int64_t i = step * kWidth; i < pass.count_; ++i) apply<T, 1>({i, i});
        return;
      }
    } else {
      pass.indexer_.locate(step, offsets);
    }
    apply<T, kWidth>(offsets);
  }

  template <class T, int kWidth>
  OPSMITH_HOST_DEVICE void apply(const int64_t (&offsets)[4]) const {
    using A = Accumulator<T>;
    using Values = device::Vector<T, kWidth>;
    const auto load = [](const void* data, int64_t offset) {
      return *reinterpret_cast<const Values*>(static_cast<const T*>(data) + offset);
    };
    const int64_t channel_stride = pass.indexer_.strides[0][kByChannel] / kWidth;
    Values result = load(at.acc, offsets[kAcc]);
    const bool gated = kFlat && at.gate;
    const Values gate = gated ? load(at.gate, offsets[kAcc]) : Values{};
    const Values residual = !kFlat && at.residual ? load(at.residual, offsets[kResidual]) : Values{};
    A values[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      values[i] = static_cast<A>(result.values[i]);
      if (!kFlat && at.bias)
        values[i] += static_cast<A>(static_cast<const T*>(at.bias)[offsets[kByChannel] + i * channel_stride]);
    }
    if (!kFlat && at.affine)
      apply_affine(static_cast<const A*>(at.affine) + offsets[kByChannel], pass.affine_channels_,
                   channel_stride, values);
    apply_activation<T>(pass.activation_, gated, values);
    for (int i = 0; i < kWidth; ++i) {
      if (gated) values[i] *= static_cast<A>(gate.values[i]);
      result.values[i] = static_cast<T>(kFlat ? values[i] : values[i] + static_cast<A>(residual.values[i]));
    }
    *reinterpret_cast<Values*>(static_cast<T*>(at.out) + offsets[kOut]) = result;
  }
};

EpiloguePass::EpiloguePass(const Layout& out, const Layout& acc, Activation activation,
                           const Layout& by_channel, int64_t affine_channels, const Layout& residual)
    : indexer_(out.shape, {out.strides, acc.strides, by_channel.strides, residual.strides}),
      count_(out.numel()),
      affine_channels_(affine_channels),
      dtype_(out.dtype),
      activation_(activation) {
  const int width = kMaxAlignment / size_of(dtype_);
  const auto has_runs = [&](Tensor tensor, const Layout& layout, int length) {
    return layout.alignment == kMaxAlignment &&
           (count_ <= 1 ? length == 1 : indexer_.has_runs(tensor, length));
  };
  if (indexer_.rank == 1 && by_channel.rank() == 0 && residual.rank() == 0 && has_runs(kOut, out, 1) &&
      has_runs(kAcc, acc, 1)) {
    mode_ = Mode::flat;
  } else if (has_runs(kOut, out, width) && has_runs(kAcc, acc, width) &&
             (residual.rank() == 0 || has_runs(kResidual, residual, width)) &&
             (affine_channels == 0 || indexer_.strides[0][kByChannel] == 0 ||
              has_runs(kByChannel, by_channel, width))) {
    mode_ = Mode::vectors;
    indexer_.widen(width);
  }
}

void EpiloguePass::run(const Context& context, const Addresses& at) const {
  expect<Error>(!at.gate || mode_ == Mode::flat,
                "a gate needs packed, aligned tensors, and no bias or residual");
  const auto run_as = [&]<class T>(std::type_identity<T>) {
    const int64_t vectors = ceil_div(count_, kMaxAlignment / sizeof(T));
    if (mode_ == Mode::flat) return device::for_each_element<T>(context, Job<Mode::flat>{*this, at, vectors});
    if (mode_ == Mode::vectors)
      return device::for_each_element<T>(context, Job<Mode::vectors>{*this, at, vectors});
    device::for_each_element<T>(context, Job<Mode::scalars>{*this, at, count_});
  };
  dtype_ == DType::int32 ? run_as(std::type_identity<int32_t>{}) : visit_real(dtype_, run_as);
}

}  // namespace opsmith
