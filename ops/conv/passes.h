// The passes over GPU memory that surround a convolution kernel.
#pragma once

#include "../common/copy.h"
#include "convolution.h"

namespace opsmith::conv {

/// The part of a convolution's epilogue that a kernel doesn't fuse. The sums or the residual may be y itself.
class Epilogue {
 public:
  Epilogue() = default;
  /// `by_channel` says whether the bias or the affine step is still to be done.
  Epilogue(const Convolution& conv, const Layout& sums, bool by_channel);
  void run(const Context& context, const Call& call, const void* sums) const;

 private:
  Operand by_channel_, residual_;
  StridedIndexer<4> indexer_;
  DType dtype_ = DType::float32;
  Activation activation_ = Activation::none;
  bool scaled_ = false;
  bool vectorized_ = false;
};

/// Reduces the float32 partial sums of a 2-D weight gradient in a fixed order, which is deterministic.
class PartialSums {
 public:
  PartialSums() = default;
  PartialSums(const Layout& weight, int parts, Planner& planner);
  /// The partial sums, as [part][filter row][filter column][input channel][output channel].
  float* partials(const Context& context) const { return context.scratch<float>(partials_); }
  void run(const Context& context, void* weight) const;

 private:
  StridedIndexer<2> indexer_;
  DType dtype_ = DType::float32;
  int parts_ = 0;
  Scratch partials_;
};

}  // namespace opsmith::conv
