#include "epilogue.h"
#include "opsmith/cuda/for_each.h"
#include "opsmith/device/fast_math.cuh"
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

template <bool kVectors>
struct EpiloguePass::Job {
  EpiloguePass pass;
  Addresses at;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t step) const {
    constexpr int kWidth = kVectors ? kMaxAlignment / sizeof(T) : 1;
    if (kVectors && step >= pass.steps_) {
      const int64_t i = pass.steps_ * kWidth + (step - pass.steps_);
      return apply<T, 1>({i, i, 0, i});
    }
    int64_t offsets[4];
    pass.indexer_.locate(step, offsets);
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
    const Values gate = at.gate ? load(at.gate, offsets[kAcc]) : Values{};
    const Values residual = at.residual ? load(at.residual, offsets[kResidual]) : Values{};
    A values[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      values[i] = static_cast<A>(result.values[i]);
      if (at.bias)
        values[i] += static_cast<A>(static_cast<const T*>(at.bias)[offsets[kByChannel] + i * channel_stride]);
    }
    if (at.affine)
      apply_affine(static_cast<const A*>(at.affine) + offsets[kByChannel], pass.affine_channels_,
                   channel_stride, values);
    apply_activation<T>(pass.activation_, at.gate != nullptr, values);
    if (at.gate) {
      for (int i = 0; i < kWidth; ++i) values[i] *= static_cast<A>(gate.values[i]);
    }
    for (int i = 0; i < kWidth; ++i)
      result.values[i] = static_cast<T>(values[i] + static_cast<A>(residual.values[i]));
    *reinterpret_cast<Values*>(static_cast<T*>(at.out) + offsets[kOut]) = result;
  }
};

EpiloguePass::EpiloguePass(const Layout& out, const Layout& acc, Activation activation,
                           const Layout& by_channel, int64_t affine_channels, const Layout& residual)
    : indexer_(out.shape, {out.strides, acc.strides, by_channel.strides, residual.strides}),
      affine_channels_(affine_channels),
      dtype_(out.dtype),
      activation_(activation) {
  const int width = kMaxAlignment / size_of(dtype_);
  const int64_t tail = indexer_.rank == 1 && by_channel.rank() == 0 ? indexer_.shape[0] % width : 0;
  StridedIndexer<4> vectors = indexer_;
  vectors.shape[0] -= tail;
  const auto has_runs = [&](Tensor tensor, const Layout& layout) {
    return layout.alignment == kMaxAlignment && vectors.has_runs(tensor, width);
  };
  vectorized_ =
      has_runs(kOut, out) && has_runs(kAcc, acc) && (residual.rank() == 0 || has_runs(kResidual, residual)) &&
      (affine_channels == 0 || vectors.strides[0][kByChannel] == 0 || has_runs(kByChannel, by_channel));
  if (vectorized_) {
    vectors.widen(width);
    indexer_ = vectors;
    tail_ = tail;
  }
  steps_ = out.numel() > 0 ? indexer_.steps() : 0;
}

void EpiloguePass::run(const Context& context, const Addresses& at) const {
  const auto run_as = [&]<class T>(std::type_identity<T>) {
    if (vectorized_) return device::for_each_element<T>(context, Job<true>{*this, at, steps_ + tail_});
    device::for_each_element<T>(context, Job<false>{*this, at, steps_});
  };
  dtype_ == DType::int32 ? run_as(std::type_identity<int32_t>{}) : visit_real(dtype_, run_as);
}

}  // namespace opsmith
