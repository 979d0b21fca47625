#pragma once

#include "opsmith/device/types.h"

namespace opsmith::device {

/// How a float32 product's operands were split into high and low parts, which depends on their values.
struct FloatSplit {
  enum class Route : uint8_t {
    halves,  ///< scaled float16: runs of 64 high parts and 64 low parts, in the first half of each row
    tf32,    ///< runs of 32 high parts and 32 low parts
    none,    ///< a value can't be split, so the product must be computed again
  };
  /// A float16 low part is scaled by this, so that it is as far from underflow as its high part.
  static constexpr float kLowScale = 0x1p11f;

  Route route;
  float unscale;  ///< for the sums of halves
};

}  // namespace opsmith::device
