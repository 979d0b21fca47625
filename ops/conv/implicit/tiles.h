// What both of `cuda.implicit`'s kernels plan in the same way: tiles of pixels, and slabs of channels.
#pragma once

#include <array>
#include <vector>

#include "../staging.h"
#include "parameters.h"

namespace opsmith::conv::implicit {

/// A number for each of images, depth, height and width.
using Sides = std::array<int, 4>;

Box box_of(const Sides& sides);
inline std::array<Axis, 4> axes_of(const Convolution& conv) {
  return {Axis{.in = conv.batch, .out = conv.batch}, conv.depth, conv.height, conv.width};
}

/// Each tensor stays in its own format. It declines what the kernels can't take.
Needs needs_of(const Convolution& conv);

inline bool splits_floats(const Problem& problem, const Convolution& conv) {
  return conv.dtype == DType::float32 && problem.precision() == Precision::highest;
}

/// Whether groups are narrow enough to be bundled into eight channels.
inline bool can_bundle(const Convolution& conv) {
  const int64_t channels = conv.in_channels / conv.groups;
  return conv.groups > 1 && conv.in_channels == conv.out_channels && channels < 8 && 8 % channels == 0;
}

/// The least size that covers `size` in as few pieces as `limit` does, rounded up to `multiple`.
inline int even_part(int64_t size, int64_t limit, int multiple = 1) {
  return static_cast<int>(round_up(ceil_div(size, ceil_div(size, limit)), multiple));
}

/// The tiles that cover `sizes`, in a run for each of at most `blocks`.
Tiles tiles_covering(const Sides& sizes, const Sides& tile, int64_t blocks);
/// Tiles of about `pixels` pixels, in a few proportions.
std::vector<Sides> tiles_of(const Sides& sizes, int pixels);
Sides tile_from(const Config& config, const Sides& sizes);
Config config_of(const Sides& tile);
/// Reads a setting, and declines one that is out of range.
int setting(const Config& config, const char* name, int most);

/// The region that begins at index · step + offset. Its table is yet to be placed.
Region region_of(const Operand& tensor, const Sides& extents, const Sides& steps, const Sides& offsets = {},
                 int pixel_multiple = 1);
/// The region of x that a tile of y reads.
Region windows_of(const Convolution& conv, const Sides& tile);
/// The bytes between neighbouring pixels of a staged region, along each axis.
Sides pitches_of(const Region& region, int pitch);

Sharing sharing_of(bool by_warps, int pieces, int threads);
/// A slab of `groups` runs of `width` channels. Its pitch is an odd multiple of `pitch_unit` bytes.
Slab slab_of(const Operand& tensor, int group_channels, int groups, int width, int pitch_unit, int threads);

/// What it takes a block to stage a slab of a region.
struct Traffic {
  Traffic(const Region& region, const Slab& slab, int threads);

  double locating;      ///< the instructions of each warp for a new table
  double instructions;  ///< of each warp
  double trips;         ///< to memory, one after another
  double bytes;         ///< in whole sectors
  double shared_clocks;
};

/// How often a block makes new tables.
inline double locatings(const Tiles& tiles) {
  return 1 + (tiles.run - 1.0) * (1 + (tiles.partial_group > 0)) / tiles.image_groups.value();
}

/// Hands out parts of shared memory.
class SharedMemory {
 public:
  int take(int64_t bytes) {
    const int64_t offset = bytes_;
    bytes_ += round_up(bytes, 16);
    return static_cast<int>(offset);
  }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = kZeroBytes;
};

/// Keeps the configurations of least cost.
class Shortlist {
 public:
  template <class Tiling>
  void consider(const Tiling& tiling, const Cost& cost) {
    const double seconds = cost.seconds();
    if (entries_.size() < length_ || seconds < entries_.back().seconds)
      insert({tiling.config(), cost, seconds});
  }
  explicit Shortlist(const Offers& offers);
  void offer(Offers& offers) const;

 private:
  struct Entry {
    Config config;
    Cost cost;
    double seconds;
  };
  void insert(Entry entry);

  size_t length_;
  std::vector<Entry> entries_;
};

}  // namespace opsmith::conv::implicit
