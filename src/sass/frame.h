// Finds where each instruction of a function reads and writes in the stack frame.
#pragma once

#include <cstdint>
#include <vector>

#include "sass/loops.h"
#include "sass/values.h"

namespace opsmith::sass {

/// An extent covers the frame offsets [begin, end).
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct FrameAccess {
  enum class Role : std::uint8_t {
    kLoad,
    kStore,
    kGeneric,  ///< A generic load or store through a pointer into the frame.
    kOpaque,   ///< A call or return, after which anything may be read.
  };

  int instruction = 0;
  Role role = Role::kLoad;
  Value address;
  bool spill = false;  ///< The listing shows that its slot holds a spilled register.
  Extent possible;     ///< Every byte that it could touch.
  Extent likely;       ///< The bytes that it touches if its index stays within its array.

  bool fixed() const { return address.in_frame && address.exact(); }
};

struct Frame {
  int bytes = 0;
  Extent extent;                      ///< Covers every access.
  std::vector<FrameAccess> accesses;  ///< In listing order.
};

Frame analyze_frame(const Function& function, const FlowGraph& graph, const LoopForest& forest);

}  // namespace opsmith::sass
