// An elementwise pass for whatever part of an epilogue a kernel doesn't fuse.
#pragma once

#include "opsmith/context.h"
#include "strided_indexer.h"

namespace opsmith {

/// One channel's bias, scale and shift, from the rows of an `affine` argument. The bias stays apart from the
/// shift so that a large mean cancels before anything is scaled, as it does in batch normalisation.
template <class A>
struct Affine {
  A bias, scale, shift;

  OPSMITH_HOST_DEVICE static Affine load(const void* rows, int64_t channels, int64_t channel) {
    const A* column = static_cast<const A*>(rows) + channel;
    return {column[0], column[channels], column[2 * channels]};
  }
  OPSMITH_HOST_DEVICE A operator()(A sum) const { return (sum + bias) * scale + shift; }
};

/// Computes out = activation(affine(acc + bias)) · gate + residual, on the host or a GPU. The tensors have
/// one real or int32 dtype, and `acc` or the residual may be `out` itself.
class EpiloguePass {
 public:
  /// Absent operands are null. `gate` has the layout of `acc`.
  struct Addresses {
    void* out;
    const void *acc, *gate, *bias, *affine, *residual;
  };

  EpiloguePass() = default;
  /// The layouts are broadcast to the shape of `out`, and are empty for absent operands. `by_channel` is the
  /// bias, or if `affine_channels` isn't 0, the first row of the affine step.
  EpiloguePass(const Layout& out, const Layout& acc, Activation activation, const Layout& by_channel = {},
               int64_t affine_channels = 0, const Layout& residual = {});
  void run(const Context& context, const Addresses& at) const;

  /// `flat` is the fast path for packed, aligned tensors with no bias or residual. Only it takes a gate.
  enum class Mode : uint8_t { scalars, vectors, flat };
  template <Mode>
  struct Job;  ///< public, because nvcc requires that of a kernel's template arguments

 private:
  StridedIndexer<4> indexer_;
  int64_t count_ = 0;
  int64_t affine_channels_ = 0;
  DType dtype_ = DType::float32;
  Activation activation_ = Activation::none;
  Mode mode_ = Mode::scalars;
};

}  // namespace opsmith
