#pragma once

#include "tiles.h"

namespace opsmith::conv::implicit {

/// The MMAs down a warp's tile. Split float32 has twice the accumulators.
constexpr int rows_for(int columns, bool is_float) {
  return !is_float || columns == 1 ? 5 : columns == 4 ? 2 : 3;
}

/// One configuration of a weight gradient.
struct CorrelationTiling {
  Sides tile;
  int groups, channels, filters;  ///< of a slab, after any bundling
  int columns;                    ///< the MMAs across a warp's tile
  int parts;                      ///< blocks that share a slab, and split its pixels

  static CorrelationTiling from(const Config& config, const Convolution& conv);
  Config config() const;
};

/// What follows from a tiling: the kernel's parameters apart from the addresses, and its grid.
struct CorrelationSchedule {
  CorrelationSchedule(const Convolution& conv, const CorrelationTiling& tiling);

  bool fits(const Gpu& gpu) const {
    return warps <= kMaxWarps && shared_bytes <= gpu.shared_memory_per_block;
  }
  /// Warps beyond the working ones still stage tiles.
  int threads() const { return 32 * static_cast<int>(warps < 4 ? 4 : warps); }

  Correlation fixed{};
  int parts;
  int64_t warps, shared_bytes;
};

void offer_correlation_tilings(const Problem& problem, Offers& offers);

}  // namespace opsmith::conv::implicit
