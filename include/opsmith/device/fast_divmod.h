#pragma once

#include "opsmith/device/types.h"

namespace opsmith::device {

/// Divides numbers under 2^31 by multiplying and shifting, because GPUs have no divide instruction.
class FastDivmod {
 public:
  FastDivmod() = default;
  OPSMITH_HOST_DEVICE explicit FastDivmod(int64_t value)
      : value_(static_cast<uint32_t>(value > 1 ? value : 1)) {
    while (uint64_t{1} << shift_ < value_) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  OPSMITH_HOST_DEVICE uint32_t value() const { return value_; }

  struct Result {
    uint32_t quotient, remainder;
  };
  OPSMITH_HOST_DEVICE Result divmod(uint32_t number) const {
    const uint32_t quotient =
        (static_cast<uint32_t>(uint64_t{number} * multiplier_ >> 32) + number) >> shift_;
    return {quotient, number - quotient * value_};
  }

 private:
  uint32_t value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace opsmith::device
