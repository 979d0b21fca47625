// How a grid's blocks share the SMs and their shared memory's banks, for the kernels' costs and layouts.
#pragma once

#include <algorithm>
#include <span>

#include "opsmith/context.h"

namespace opsmith {

/// The blocks that one SM holds at a time.
inline int resident_blocks(const Gpu& gpu, int threads, int registers, int64_t shared_bytes) {
  constexpr int kReservedBytes = 1024;  // for each block
  const int64_t by_memory = (gpu.shared_memory_per_block + kReservedBytes) / (shared_bytes + kReservedBytes);
  return std::max(1,
                  std::min({65536 / (threads * registers), 2048 / threads, 32, static_cast<int>(by_memory)}));
}

/// The clocks that shared memory takes to serve these byte offsets together.
inline int bank_conflicts(std::span<const int> offsets) {
  int words[32] = {};
  for (auto at = offsets.begin(); at != offsets.end(); ++at) {
    if (std::none_of(offsets.begin(), at, [&](int other) { return other / 4 == *at / 4; }))
      ++words[*at / 4 % 32];
  }
  return std::ranges::max(words);
}

}  // namespace opsmith
