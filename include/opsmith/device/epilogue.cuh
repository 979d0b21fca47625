// What happens to a tile's sums between the registers and memory.
#pragma once

#include "opsmith/device/activation.cuh"
#include "opsmith/device/fragment_store.cuh"
#include "opsmith/device/held_vector.cuh"
#include "opsmith/device/launch.h"

namespace opsmith::device {

/// The functor of a GEMM that has none of its own. See opsmith/device/fused_gemm.cuh.
struct NoFunctor {};

/// In a functor's place, this has the inputs of the activation and the gate stored too, in 16 bits.
struct KeptSums {
  TensorMap sums, up_sums;
};

/// Applies a GemmCall's scales, addend, activation, gate and residual, and then the functor, to one warp's
/// part of a tile. Make it before the product: it starts the loads, which afterwards would each wait a
/// microsecond behind the copy engine's traffic. A `kScaled` one has scales, and otherwise at most a vector
/// to add.
template <class Sums, bool kScaled, class Functor>
class TileEpilogue {
 public:
  using Part = Fragment<Sums::kPieceColumns>;

  /// `corner` is the place of the first piece.
  __device__ TileEpilogue(const HopperParameters& p, FragmentStore& store, const Part& corner)
      : p_(p), store_(store), corner_(corner) {
    if (p.bare || kScaled) return;  // the loops for 8-bit operands have no registers to spare
    const GemmCall& call = p.call;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const MatrixView& operand = which ? call.residual : call.addend;
      if (!operand.data || is_vector(operand)) continue;
      is_fetched(which) ? fetch(operand) : prefetch(operand);
    }
    if (!call.addend.data || !is_vector(call.addend)) return;
    call.addend.column_stride == 0 ? bias_.load_rows(call.addend, corner)
                                   : bias_.load_columns(call.addend, corner);
  }

  __device__ void finish(Sums& sums, const Functor& functor) {
    if (std::is_same_v<Functor, NoFunctor> && p_.bare) {
#pragma unroll
      for (int piece = 0; piece < Sums::kPieces; ++piece)
        store_.store_as<uint16_t>(part(piece, sums.piece(piece)), true);
      return;
    }
    // Unrolled, this would outgrow the instruction cache.
#pragma unroll 1
    for (int piece = 0; piece < Sums::kPieces; ++piece) {
      typename Sums::Piece values;
      const Part here = part(piece, values);
      if (!here.inside() || (is_gated() && piece % Sums::kPiecesAcross >= kHalfway)) continue;
      sums.copy_piece(piece, values);
      scale(here);
      if (p_.call.addend.data) add(false, piece, here);
      if constexpr (kKeeps) store_.store_as<uint16_t>(here, true, &functor.sums);
      activate(sums, piece, values, functor);
      if (!kScaled && p_.call.residual.data) add(true, piece, here);
      apply(functor, here);
      store_.store(here);
    }
  }

 private:
  static_assert(Sums::kSlices <= 2, "a warp's lanes take one row each");
  static constexpr bool kKeeps = std::is_same_v<Functor, KeptSums>;
  static constexpr int kCount = Sums::kPieceColumns / 2;
  /// A gated tile has the second weight's sums to the right of this piece.
  static constexpr int kHalfway = Sums::kPiecesAcross / 2;

  static __device__ bool is_vector(const MatrixView& x) { return x.row_stride == 0 || x.column_stride == 0; }
  __device__ bool is_gated() const { return !kScaled && Sums::kColumns % 128 == 0 && p_.call.gated; }
  /// A fetch puts each piece in the buffer that its store will use, so a piece can have only one store.
  __device__ bool is_fetched(bool residual) const {
    return !kKeeps && p_.fetched == (residual ? Fetched::residual : Fetched::addend);
  }

  __device__ Part part(int piece, float* values = nullptr) const {
    return corner_.moved(values, piece / Sums::kPiecesAcross * 64,
                         piece % Sums::kPiecesAcross * Sums::kPieceColumns);
  }

  __device__ void fetch(const MatrixView& matrix) const {
    FragmentStore ahead = store_;
    ahead.drain();
#pragma unroll 1
    for (int piece = 0; piece < Sums::kPieces; ++piece) {
      if (part(piece).inside()) ahead.fetch(matrix, part(piece));
    }
  }

  __device__ void prefetch(const MatrixView& matrix) const {
    const int size = matrix.dtype == DType::float32 ? 4 : 2;
    const int row = corner_.first_row + corner_.lane / 16 * 64 + corner_.lane % 16;
    if (row >= corner_.rows || corner_.lane >= 16 * Sums::kSlices) return;
    const char* start = static_cast<const char*>(matrix.data) +
                        matrix.offset(corner_.batch, row, corner_.first_column) * size;
    const int bytes = min(Sums::kColumns, corner_.columns - corner_.first_column) * size;
#pragma unroll 1
    for (int at = 0; at < bytes; at += 128) prefetch_to_l2(start + at);
  }

  __device__ void scale(const Part& here) const {
    if (p_.alpha != 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) here.values[i] *= p_.alpha;
    }
    if (!kScaled || !p_.call.scale_a.data) return;
    const auto times = [](float value, float factor) { return value * factor; };
    HeldVector<Sums::kPieceColumns> of_a, of_b;
    of_a.load_rows(p_.call.scale_a, here);
    of_b.load_columns(p_.call.scale_b, here);
    of_a.combine_rows(DType::float32, 0, here, times);
    of_b.combine_columns(DType::float32, 0, here, times);
  }

  __device__ void add_vector(const MatrixView& vector, float factor, bool held, int piece,
                             const Part& here) const {
    const auto plus = [=](float value, float x) { return fmaf(factor, x, value); };
    const int across = Sums::kPiecesAcross;
    HeldVector<Sums::kPieceColumns> fresh;
    if (vector.column_stride == 0) {
      if (held) return bias_.combine_rows(vector.dtype, piece / across, here, plus);
      fresh.load_rows(vector, here);
      fresh.combine_rows(vector.dtype, 0, here, plus);
    } else {
      if (held) return bias_.combine_columns(vector.dtype, piece % across * Sums::kPieceColumns, here, plus);
      fresh.load_columns(vector, here);
      fresh.combine_columns(vector.dtype, 0, here, plus);
    }
  }

  __device__ void add(bool residual, int piece, const Part& here) const {
    const MatrixView& operand = residual ? p_.call.residual : p_.call.addend;
    const float factor = residual ? 1 : p_.beta;
    if (kScaled || is_vector(operand)) {
      add_vector(operand, factor, !kScaled && !residual, piece, here);
    } else if (operand.dtype == DType::float32) {
      here.add_floats(operand, factor);
    } else {
      uint32_t pairs[Part::kPairs];
      is_fetched(residual) ? store_.read_fetched(pairs) : here.load(operand, pairs);
      here.add(pairs, operand.dtype, factor);
    }
  }

  __device__ void activate(Sums& sums, int piece, float* values, const Functor& functor) const {
    if (kScaled || p_.call.activation == Activation::none) return;
    if (is_gated() &&
        (p_.call.activation == Activation::gelu || p_.call.activation == Activation::gelu_tanh)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = cut_off_gelu(values[i]);
    }
    activate_registers<kCount>(p_.call.activation, values);
    if (!is_gated()) return;
    typename Sums::Piece up;
    sums.copy_piece(piece + kHalfway, up);
    if constexpr (kKeeps) store_.store_as<uint16_t>(part(piece, up), true, &functor.up_sums);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= up[i];
  }

  static __device__ void apply(const Functor& functor, const Part& here) {
    if constexpr (!std::is_same_v<Functor, NoFunctor> && !kKeeps) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Values beyond the edge are never stored, so the functor sees them at a position that exists.
        here.values[i] = functor(here.values[i], min(here.row(i / 2 % 2), here.rows - 1),
                                 min(here.column(i / 4) + i % 2, here.columns - 1));
      }
    }
  }

  const HopperParameters& p_;
  FragmentStore& store_;
  Part corner_;
  HeldVector<Sums::kColumns> bias_;
};

}  // namespace opsmith::device
