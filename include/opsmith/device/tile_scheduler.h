#pragma once

#include "opsmith/device/fast_divmod.h"

namespace opsmith::device {

/// CTAs in a cluster along M and N. Two take adjacent tiles, and multicast the operand that they share.
enum class ClusterShape : uint8_t { m1n1, m2n1, m1n2 };

/// One work item: a tile of the output, accumulated over one split of K.
struct Tile {
  int m;  ///< in tiles
  int n;
  int split;
  int batch;
};

/// A static persistent scheduler. It rasterises the tiles in groups of rows, so that those in flight form a
/// near square whose operands stay in L2. The tiles of a cluster share one index.
class TileScheduler {
 public:
  TileScheduler() = default;
  /// The tile counts are in clusters. `raster_group` rows of tiles are visited together, column by column.
  OPSMITH_HOST_DEVICE TileScheduler(ClusterShape cluster_shape, int64_t tiles_m, int64_t tiles_n,
                                    int64_t raster_group, int splits, int64_t batches)
      : tiles_m(static_cast<uint32_t>(tiles_m)),
        tiles_n(static_cast<uint32_t>(tiles_n)),
        count(static_cast<uint32_t>(tiles_m * tiles_n * splits * batches)),
        cluster_shape(cluster_shape),
        per_matrix_(tiles_m * tiles_n),
        per_group_(raster_group * tiles_n),
        group_rows_(raster_group),
        last_group_rows_(tiles_m % raster_group),
        splits_(splits) {}

  OPSMITH_HOST_DEVICE int cluster_size() const { return cluster_shape == ClusterShape::m1n1 ? 1 : 2; }

  OPSMITH_HOST_DEVICE Tile tile(uint32_t index, int cta_rank) const {
    const auto [matrix, in_matrix] = per_matrix_.divmod(index);
    const auto [batch, split] = splits_.divmod(matrix);
    const auto [group, in_group] = per_group_.divmod(in_matrix);
    const uint32_t first_row = group * group_rows_.value();
    const FastDivmod rows = first_row + group_rows_.value() > tiles_m ? last_group_rows_ : group_rows_;
    const auto [column, row] = rows.divmod(in_group);
    const auto m = static_cast<int>(first_row + row);
    // Every other raster group runs backwards, so that it starts on the columns that are still in L2.
    const auto n = static_cast<int>(group & 1 ? tiles_n - 1 - column : column);
    return {.m = cluster_shape == ClusterShape::m2n1 ? 2 * m + cta_rank : m,
            .n = cluster_shape == ClusterShape::m1n2 ? 2 * n + cta_rank : n,
            .split = static_cast<int>(split),
            .batch = static_cast<int>(batch)};
  }

  uint32_t tiles_m = 1;
  uint32_t tiles_n = 1;
  uint32_t count = 1;
  ClusterShape cluster_shape = ClusterShape::m1n1;

 private:
  FastDivmod per_matrix_, per_group_, group_rows_, last_group_rows_, splits_;
};

#ifdef __CUDACC__
/// This CTA's tiles. With `pingpong`, they are every other one of them, starting from number `consumer`.
struct CtaTiles {
  const TileScheduler& scheduler;
  bool pingpong = false;
  int consumer = 0;

  struct Work : Tile {
    bool is_first, has_next;  ///< among all the CTA's tiles
  };

  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    const int shift = scheduler.cluster_size() - 1;
    const uint32_t clusters = gridDim.x >> shift;
#pragma unroll 1
    for (uint32_t index = (blockIdx.x >> shift) + (pingpong ? consumer * clusters : 0);
         index < scheduler.count; index += clusters * (pingpong ? 2 : 1))
      visit(Work{scheduler.tile(index, blockIdx.x & shift), index == blockIdx.x >> shift,
                 index + clusters < scheduler.count});
  }
};
#endif

}  // namespace opsmith::device
