#pragma once

#include "tiles.h"

namespace opsmith::conv::implicit {

/// The groups as the kernel sees them. Channels are what it reads, and filters what it makes.
struct Groups {
  explicit Groups(const Convolution& conv);
  /// A depthwise convolution's channels, so many at a time.
  Groups(const Convolution& conv, int width)
      : count(static_cast<int>(ceil_div(conv.groups, width))), channels(width), filters(width) {}

  int count, channels, filters;
  int bundled = 0;  ///< the channels of a true group, if several make one
};

/// One configuration of a convolution or of its input's gradient.
struct FilterTiling {
  Sides tile;
  int groups, channels, filters;  ///< of a slab; a depthwise one is one group of `channels`
  int columns;                    ///< the MMAs across a warp's tile, or 0 for depthwise FMAs
  bool packs;                     ///< whether a first pass packs the weight

  static FilterTiling from(const Config& config, const Convolution& conv);
  Config config() const;
};

/// What follows from a tiling: the kernel's parameters apart from the addresses, and its grid.
struct FilterSchedule {
  FilterSchedule(const Problem& problem, const Convolution& conv, const FilterTiling& tiling);

  int64_t packed_pieces() const {
    return int64_t{fixed.slabs.value()} * fixed.chunks.value() * fixed.packed_pieces.value();
  }

  Filtering fixed{};
  int64_t blocks, shared_bytes;
  int resident;
};

/// The sizes of the space that tiles divide. In an input gradient, each position stands for all its phases.
Sides tiled_sizes(const Convolution& conv);
bool is_depthwise(const Convolution& conv);

void offer_filter_tilings(const Problem& problem, Offers& offers);

}  // namespace opsmith::conv::implicit
