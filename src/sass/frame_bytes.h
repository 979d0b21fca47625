// Represents sets of a stack frame's bytes in constant space.
#pragma once

#include <bitset>

#include "sass/frame.h"

namespace opsmith::sass {

/// Each bit stands for one byte, or for a group of bytes if the frame is larger than the set.
using ByteSet = std::bitset<4096>;

class FrameBytes {
 public:
  explicit FrameBytes(const Frame& frame)
      : origin_(frame.extent.begin), group_((frame.extent.end - origin_ - 1) / kBits + 1) {
    for (const FrameAccess& access : frame.accesses) {
      if (access.spill && access.fixed()) spill_slots_ |= covered(access.possible);
    }
  }

  /// Returns the groups that an extent of `access` overlaps. An indexed access never reaches a spill slot.
  ByteSet touched(const FrameAccess& access, const Extent& extent) const {
    const ByteSet bytes =
        range((extent.begin - origin_) / group_, (extent.end - origin_ + group_ - 1) / group_);
    const bool indexed = access.address.in_frame && !access.fixed() && !access.spill;
    return indexed && (bytes & ~spill_slots_).any() ? bytes & ~spill_slots_ : bytes;
  }

  /// Returns the groups that lie wholly inside the extent.
  ByteSet covered(const Extent& extent) const {
    return range((extent.begin - origin_ + group_ - 1) / group_, (extent.end - origin_) / group_);
  }

 private:
  static constexpr auto kBits = static_cast<std::int64_t>(ByteSet().size());

  static ByteSet range(std::int64_t begin, std::int64_t end) {
    return end <= begin ? ByteSet() : ~ByteSet() >> (kBits - (end - begin)) << begin;
  }

  std::int64_t origin_;
  std::int64_t group_;
  ByteSet spill_slots_;
};

}  // namespace opsmith::sass
