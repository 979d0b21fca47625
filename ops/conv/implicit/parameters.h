// The run-time parameters of `cuda.implicit`, an implicit GEMM for convolutions of any shape.
//
// A block takes a slab of the channels and a run of tiles of pixels. It stages each tile's input, halo and
// all, in shared memory with the channels last. A filter's tap is then just an offset there.
#pragma once

#include <vector_types.h>

#include "opsmith/device/fast_divmod.h"

namespace opsmith::conv::implicit {

using device::FastDivmod;

inline constexpr int kThreads = 256;
inline constexpr int kMaxWarps = 16;   ///< of a block that sums a weight gradient
inline constexpr int kUnitBytes = 16;  ///< a run of channels that moves as one
inline constexpr int kZeroBytes = 16;  ///< shared memory begins with zeros, which stand in for absent terms
inline constexpr int kMaxPhases = 9;
inline constexpr int kWarpPixels = 32;
inline constexpr int kThreadPixels = 4;  ///< in a depthwise convolution

/// Splits an index over images, depth, height and width.
struct Box {
  FastDivmod sides[4];

  OPSMITH_HOST_DEVICE int count() const {
    return sides[0].value() * sides[1].value() * sides[2].value() * sides[3].value();
  }
  /// An index past the end gives an image past the end.
  OPSMITH_HOST_DEVICE void split(uint32_t index, int (&place)[4]) const {
    for (int axis = 3; axis > 0; --axis) {
      const auto [rest, position] = sides[axis].divmod(index);
      place[axis] = static_cast<int>(position);
      index = rest;
    }
    place[0] = static_cast<int>(index);
  }
  OPSMITH_HOST_DEVICE int offset(uint32_t index, const int (&strides)[4]) const {
    int place[4];
    split(index, place);
    return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2] + place[3] * strides[3];
  }
};

/// Each block takes a run of tiles. Images come fastest, so most tiles can use the tables of the one before.
struct Tiles {
  Box places;  ///< in an image
  FastDivmod image_groups;
  int partial_group;  ///< the one with fewer images than the others, or 0
  int count, run;

  OPSMITH_HOST_DEVICE int blocks() const { return (count + run - 1) / run; }
  OPSMITH_HOST_DEVICE bool needs_new_tables(int tile) const {
    const int group = static_cast<int>(image_groups.divmod(tile).remainder);
    return group == 0 || group == partial_group;
  }
};

/// The pixels of a tensor that belong to each tile.
struct Region {
  void* data;
  int sizes[4], strides[4];
  int channel_stride;
  int steps[4], offsets[4];  ///< a tile's region begins at its index · step + offset
  Box box;
  int pixels;  ///< those of the box, and any padding after them
  int table;   ///< where shared memory holds each pixel's offset in the tensor, or -1
};

/// How a block's threads divide the pieces of a region's pixels. Each keeps its piece as it steps through
/// pixels.
struct Sharing {
  bool by_warps;      ///< a warp takes one piece of neighbouring pixels, and not neighbouring pieces
  FastDivmod pieces;  ///< taken at once
  int pixels;         ///< taken at once
};

/// The channels of a tensor that a block stages: the same run of each of a few groups, padded to whole units.
struct Slab {
  int groups, width;
  int group_channels, all_channels;  ///< of the tensor
  FastDivmod group_units;
  Sharing sharing;  ///< by warps if single elements must be gathered
  int pitch;        ///< in bytes

  OPSMITH_HOST_DEVICE int units() const { return groups * static_cast<int>(group_units.value()); }
};

/// The outputs of a strided input gradient that share their taps. Any other convolution has one phase.
struct Phase {
  Box taps;
  int first_step, steps;
  int weight_offset, source_offset,
      sums_offset;  ///< of its first tap and output, in elements, bytes and bytes
};

/// Forward, or the input's gradient. Members that are named for a table or buffer are offsets in shared
/// memory.
struct Filtering {
  Region source, target;
  Slab slab;
  Tiles tiles;
  Box tile;
  int source_steps[4], sums_steps[4];  ///< in bytes, between a tile's pixels

  const void* weight;
  uint2* packed;  ///< the weight in the order of its use, or null if each block gathers its own
  int group_stride, filter_stride, channel_stride;
  int weight_steps[4], tap_steps[4];  ///< between a phase's taps, in the weight and in the source
  Phase phases[kMaxPhases];
  int phase_count;

  int target_channels;
  int groups, group_filters, filters;  ///< the last is a slab's, in each group
  FastDivmod slabs, filter_slabs, chunks;
  FastDivmod column_tiles, steps, tile_columns;  ///< the last counts the MMAs across a tile
  FastDivmod packed_pieces;                      ///< for one chunk of a slab
  FastDivmod down;                               ///< workers that take different pixels
  FastDivmod quads;                              ///< of a pixel's sums
  Sharing store_sharing;
  /// Narrow groups are bundled into eight channels, and this many channels make a true group. Otherwise it is
  /// 0.
  int bundled;
  int padded_pixels;
  int sums_pitch;
  int patch, weights, sums, step_table, pixel_table, channel_table;

  const void *bias, *residual;
  const float* affine;
  int64_t bias_stride;
  Activation activation;
};

/// The weight's gradient.
struct Correlation {
  Region x, dy;
  Slab x_slab, dy_slab;
  Tiles tiles;
  Box tile, taps;
  int x_steps[4], tap_steps[4];  ///< in bytes

  /// Narrow groups are bundled into eight channels. A sum counts if its two channels differ only in these
  /// bits.
  int group_mask;
  int group_channels;  ///< without bundling
  FastDivmod slabs, channel_slabs, filter_slabs;
  FastDivmod column_tiles, row_tiles;  ///< of a group's warps
  FastDivmod octets;                   ///< runs of eight channels in a group
  int first_stage, stage_bytes, dy_offset, rows_offset;

  void* out;  ///< the gradient, or partial sums of that layout for each run of tiles
  bool has_parts;
  int64_t out_elements;
  bool channels_last;
  FastDivmod filters, row_length, inner_length;  ///< of the staged result
};

}  // namespace opsmith::conv::implicit
