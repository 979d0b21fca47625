// The Hopper GEMM's epilogue.
#pragma once

#include "opsmith/device/fast_math.cuh"
#include "opsmith/device/fragment.cuh"
#include "opsmith/device/fragment_store.cuh"
#include "opsmith/device/pdl.cuh"

namespace opsmith::device {

/// The functor of a GEMM that has none of its own. See opsmith/device/fused_gemm.cuh.
struct NoFunctor {};

/// A functor that derives from this is applied before the activation, rather than last.
struct BeforeActivation {};

/// Passed as the functor, this also stores the activation's input and the up projection, in 16 bits.
struct SavePreactivations {
  TensorMap preactivation, up;
};

/// Applies a GemmCall's scales, addend, activation, gate and residual, and then the functor, to one warp's
/// part of a tile. Construct it before the mainloop: that starts its loads, which would later each wait a
/// microsecond behind TMA traffic. With `kScaled` it applies scales, and at most a bias besides.
template <class Acc, bool kScaled, class Functor>
class TileEpilogue {
 public:
  using Frag = Fragment<Acc::kSubtileColumns>;

  /// `origin` is the position of the first subtile.
  __device__ TileEpilogue(const HopperParameters& p, const Functor& functor, FragmentStore& store,
                          const Frag& origin)
      : p_(p), functor_(functor), store_(store), origin_(origin) {
    if (p.bare || kScaled) return;  // the 8-bit mainloops have no registers to spare
    const GemmCall& call = p.call;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const MatrixView& operand = which ? call.residual : call.addend;
      if (!operand.data || is_vector(operand)) continue;
      is_staged(which) ? load_source(operand) : prefetch(operand);
    }
    if (!call.addend.data || !is_vector(call.addend)) return;
    call.addend.column_stride == 0 ? bias_.load_rows(call.addend, origin)
                                   : bias_.load_columns(call.addend, origin);
  }

  __device__ void finish(Acc& acc) {
    if (std::is_same_v<Functor, NoFunctor> && p_.bare) {
#pragma unroll
      for (int subtile = 0; subtile < Acc::kSubtiles; ++subtile)
        store_.store_as<uint16_t>(part(subtile, acc.subtile(subtile)), true);
      return;
    }
    // Unrolled, this would outgrow the instruction cache.
#pragma unroll 1
    for (int subtile = 0; subtile < Acc::kSubtiles; ++subtile) {
      typename Acc::Subtile values;
      const Frag fragment = part(subtile, values);
      if (!fragment.inside() || (is_gated() && subtile % Acc::kSubtilesN >= kHalfway)) continue;
      acc.copy_subtile(subtile, values);
      scale(fragment);
      if (p_.call.addend.data) add(false, subtile, fragment);
      if constexpr (kSaves) store_.store_as<uint16_t>(fragment, true, &functor_.preactivation);
      if constexpr (kFunctorFirst) apply_functor(fragment);
      activate(acc, subtile, values);
      if (!kScaled && p_.call.residual.data) add(true, subtile, fragment);
      if constexpr (!kFunctorFirst) apply_functor(fragment);
      store_.store(fragment);
    }
  }

 private:
  static_assert(Acc::kSlices <= 2, "a warp's lanes take one row each");
  static constexpr bool kSaves = std::is_same_v<Functor, SavePreactivations>;
  static constexpr bool kFunctorFirst = __is_base_of(BeforeActivation, Functor);
  static constexpr int kCount = Acc::kSubtileColumns / 2;
  /// In a gated tile, the up projection's accumulators start at this subtile.
  static constexpr int kHalfway = Acc::kSubtilesN / 2;

  static __device__ bool is_vector(const MatrixView& x) { return x.row_stride == 0 || x.column_stride == 0; }
  __device__ bool is_gated() const { return !kScaled && Acc::kColumns % 128 == 0 && p_.call.gated; }
  /// A staged source uses the buffer of its subtile's store, so that subtile can be stored only once.
  __device__ bool is_staged(bool residual) const {
    return !kSaves && p_.source_load == (residual ? SourceLoad::residual : SourceLoad::addend);
  }

  __device__ Frag part(int subtile, float* values = nullptr) const {
    return origin_.moved(values, subtile / Acc::kSubtilesN * 64,
                         subtile % Acc::kSubtilesN * Acc::kSubtileColumns);
  }

  __device__ void load_source(const MatrixView& matrix) const {
    FragmentStore ahead = store_;
    ahead.drain();
#pragma unroll 1
    for (int subtile = 0; subtile < Acc::kSubtiles; ++subtile) {
      if (part(subtile).inside()) ahead.load_source(matrix, part(subtile));
    }
  }

  __device__ void prefetch(const MatrixView& matrix) const {
    const int size = matrix.dtype == DType::float32 ? 4 : 2;
    const int row = origin_.first_row + origin_.lane / 16 * 64 + origin_.lane % 16;
    if (row >= origin_.rows || origin_.lane >= 16 * Acc::kSlices) return;
    const char* start = static_cast<const char*>(matrix.data) +
                        matrix.offset(origin_.batch, row, origin_.first_column) * size;
    const int bytes = min(Acc::kColumns, origin_.columns - origin_.first_column) * size;
#pragma unroll 1
    for (int at = 0; at < bytes; at += 128) prefetch_to_l2(start + at);
  }

  __device__ void scale(const Frag& fragment) const {
    if (p_.alpha != 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) fragment.values[i] *= p_.alpha;
    }
    if (!kScaled || !p_.call.scale_a.data) return;
    const auto times = [](float value, float factor) { return value * factor; };
    BroadcastVector<Acc::kSubtileColumns> of_a, of_b;
    of_a.load_rows(p_.call.scale_a, fragment);
    of_b.load_columns(p_.call.scale_b, fragment);
    of_a.combine_rows(DType::float32, 0, fragment, times);
    of_b.combine_columns(DType::float32, 0, fragment, times);
  }

  __device__ void add_vector(const MatrixView& vector, float factor, bool preloaded, int subtile,
                             const Frag& fragment) const {
    const auto plus = [=](float value, float x) { return fmaf(factor, x, value); };
    const int across = Acc::kSubtilesN;
    BroadcastVector<Acc::kSubtileColumns> fresh;
    if (vector.column_stride == 0) {
      if (preloaded) return bias_.combine_rows(vector.dtype, subtile / across, fragment, plus);
      fresh.load_rows(vector, fragment);
      fresh.combine_rows(vector.dtype, 0, fragment, plus);
    } else {
      if (preloaded)
        return bias_.combine_columns(vector.dtype, subtile % across * Acc::kSubtileColumns, fragment, plus);
      fresh.load_columns(vector, fragment);
      fresh.combine_columns(vector.dtype, 0, fragment, plus);
    }
  }

  __device__ void add(bool residual, int subtile, const Frag& fragment) const {
    const MatrixView& operand = residual ? p_.call.residual : p_.call.addend;
    const float factor = residual ? 1 : p_.beta;
    if (kScaled || is_vector(operand)) {
      add_vector(operand, factor, !kScaled && !residual, subtile, fragment);
    } else if (operand.dtype == DType::float32) {
      fragment.add_floats(operand, factor);
    } else {
      uint32_t pairs[Frag::kPairs];
      is_staged(residual) ? store_.read_source(pairs) : fragment.load(operand, pairs);
      fragment.add(pairs, operand.dtype, factor);
    }
  }

  __device__ void activate(Acc& acc, int subtile, float* values) const {
    if (kScaled || p_.call.activation == Activation::none) return;
    if (is_gated() &&
        (p_.call.activation == Activation::gelu || p_.call.activation == Activation::gelu_tanh)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = cut_off_gelu(values[i]);
    }
    activate_registers<kCount>(p_.call.activation, values);
    if (!is_gated()) return;
    typename Acc::Subtile up;
    acc.copy_subtile(subtile + kHalfway, up);
    if constexpr (kSaves) store_.store_as<uint16_t>(part(subtile, up), true, &functor_.up);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= up[i];
  }

  __device__ void apply_functor(const Frag& fragment) const {
    if constexpr (!std::is_same_v<Functor, NoFunctor> && !kSaves) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Out-of-bounds values are never stored, so the functor gets a clamped position for them.
        fragment.values[i] = functor_(fragment.values[i], min(fragment.row(i / 2 % 2), fragment.rows - 1),
                                      min(fragment.column(i / 4) + i % 2, fragment.columns - 1));
      }
    }
  }

  const HopperParameters& p_;
  const Functor& functor_;
  FragmentStore& store_;
  Frag origin_;
  BroadcastVector<Acc::kColumns> bias_;
};

}  // namespace opsmith::device
