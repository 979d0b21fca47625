// The passes over GPU memory that surround a convolution kernel.
#pragma once

#include "../common/copy.h"
#include "convolution.h"

namespace opsmith::conv {

/// The part of a convolution's epilogue that a kernel doesn't fuse.
class Epilogue {
 public:
  Epilogue() = default;
  /// `by_channel` says whether the bias or the affine step is still to be done.
  Epilogue(const Convolution& conv, const Layout& acc, bool by_channel)
      : bias_(by_channel ? conv.bias : Operand()),
        affine_(by_channel ? conv.affine : Operand()),
        residual_(conv.residual),
        pass_(conv.result(), acc, conv.activation, affine_ ? affine_ : bias_, affine_ ? conv.out_channels : 0,
              residual_) {}

  void run(const Context& context, const Call& call, const void* acc) const {
    pass_.run(context,
              {call["out"].data, acc, nullptr, bias_.data(call), affine_.data(call), residual_.data(call)});
  }

 private:
  Operand bias_, affine_, residual_;
  EpiloguePass pass_;
};

/// Reduces the float32 partial sums of a weight gradient in a fixed order, which is deterministic.
class PartialSums {
 public:
  PartialSums() = default;
  /// Each part is packed, with these strides.
  PartialSums(const Layout& weight, const Dims& strides, int parts, Planner& planner);
  /// Each part is [filter row][filter column][input channel][output channel].
  PartialSums(const Layout& weight, int parts, Planner& planner);
  float* partials(const Context& context) const { return context.scratch<float>(partials_); }
  void run(const Context& context, void* weight) const;

 private:
  StridedIndexer<2> indexer_;
  DType dtype_ = DType::float32;
  int parts_ = 0;
  Scratch partials_;
};

}  // namespace opsmith::conv
