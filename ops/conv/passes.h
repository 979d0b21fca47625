// The passes over GPU memory that surround a convolution kernel.
#pragma once

#include "convolution.h"
#include "walk.h"

namespace opsmith::conv {

/// Copies between two layouts of one shape and dtype.
class Copy {
 public:
  Copy() = default;
  Copy(const Layout& from, const Layout& to);
  void run(const Context& context, const void* from, void* to) const;

 private:
  Walk<2> walk_;
  int element_bytes_ = 0;
  int width_ = 1;        ///< elements that move as one
  int64_t columns_ = 0;  ///< when transposing: the size of the destination's innermost dimension
  int64_t column_stride_ = 0;
  int64_t rows_ = 0;  ///< and of the source's, which both leave `walk_`
  int64_t row_stride_ = 0;
};

/// The part of a convolution's epilogue that a kernel doesn't fuse. The sums or the residual may be y itself.
class Epilogue {
 public:
  Epilogue() = default;
  /// `by_channel` says whether the bias or the affine step is still to be done.
  Epilogue(const Convolution& conv, const Layout& sums, bool by_channel);
  void run(const Context& context, const Call& call, const void* sums) const;

 private:
  Operand by_channel_, residual_;
  Walk<4> walk_;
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
  Walk<2> walk_;
  DType dtype_ = DType::float32;
  int parts_ = 0;
  Scratch partials_;
};

}  // namespace opsmith::conv
