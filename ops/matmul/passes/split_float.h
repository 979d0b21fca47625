#pragma once

#include "../../common/pack.h"
#include "opsmith/device/float_split.h"

namespace opsmith {

/// Splits float32 operands into high and low parts, so that three products on tensor cores stand for one. One
/// pass finds the range of their values, and a second writes the narrowest parts that hold them.
class SplitFloatPass {
 public:
  void reserve(Planner& planner);
  /// Points the call's operands at their parts, and gives the address of its verdict.
  const device::FloatSplit* run(const Context& context, const Packing& a, const Packing& b, GemmCall& call,
                                bool allows_halves) const;

 private:
  Scratch ranges_, verdict_;
};

/// Computes the product on the FFMA kernel, if the verdict is that it couldn't be split.
void redo_in_float32(const Context& context, const GemmCall& call, const device::FloatSplit* verdict);

}  // namespace opsmith
