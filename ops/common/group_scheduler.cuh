// Hands a grouped product's tiles to the blocks of a kernel.
#pragma once

#include "groups.h"
#include "opsmith/device/pdl.cuh"

namespace opsmith {

struct GroupScheduler {
  static constexpr int kMostGroups = 4096;  ///< for a persistent kernel, whose table is in shared memory

  Offsets offsets;
  GroupTiling tiling;  ///< its tiles along N count clusters
  int table = 0;       ///< where the table starts in shared memory

  int table_bytes() const { return tiling.groups * static_cast<int>(sizeof(GroupEnd)); }

  /// For a kernel with a block for each possible tile. A whole warp calls it. Without offsets, it
  /// doesn't wait for the previous kernel.
  __device__ bool find(int index, GroupTile& tile) const {
    if (!offsets.has_ends) return tile = tiling.tile_in(0, {}, static_cast<int>(offsets.limit), index), true;
    device::pdl_wait();
    int group = -1;
    GroupEnd before, own;
    scan([&](int each, GroupEnd previous, GroupEnd end) {
      if (previous.tile <= index && index < end.tile) group = each, before = previous, own = end;
    });
    const uint32_t finders = __ballot_sync(~0U, group >= 0);
    if (!finders) return false;
    const auto found = [&](int value) { return __shfl_sync(~0U, value, __ffs(finders) - 1); };
    tile = tiling.tile_in(found(group), {found(before.row), found(before.tile)}, found(own.row), index);
    return true;
  }

  /// For a persistent kernel. One warp calls it, and the block must then synchronise.
  __device__ void fill_table(char* shared) const {
    auto* ends = reinterpret_cast<GroupEnd*>(shared + table);
    if (offsets.has_ends) {
      device::pdl_wait();
      scan([&](int group, GroupEnd /*previous*/, GroupEnd end) { ends[group] = end; });
    } else if (threadIdx.x % 32 == 0) {
      const auto rows = static_cast<int>(offsets.limit);
      ends[0] = {rows, tiling.rows_of_tiles(rows) * tiling.tiles_n};
    }
  }

  struct Work : GroupTile {
    bool is_first, has_next;  ///< among all the CTA's tiles
  };

  /// This CTA's tiles. With `pingpong`, they are every other one of them, starting from number `consumer`.
  struct Tiles {
    const GroupTiling& tiling;
    const GroupEnd* table;
    int cluster_size = 1;
    bool pingpong = false;
    int consumer = 0;

    template <class Visit>
    __device__ void for_each(const Visit& visit) const {
      const int shift = cluster_size - 1;
      const int clusters = gridDim.x >> shift;
      const int first = blockIdx.x >> shift;
#pragma unroll 1
      for (int index = first + (pingpong ? consumer * clusters : 0); index < count();
           index += clusters * (pingpong ? 2 : 1)) {
        Work work{tiling.tile(table, index), index == first, index + clusters < count()};
        work.n = (work.n << shift) + (blockIdx.x & shift);
        visit(work);
      }
    }
    __device__ int count() const { return table[tiling.groups - 1].tile; }
  };
  __device__ const GroupEnd* table_in(const char* shared) const {
    return reinterpret_cast<const GroupEnd*>(shared + table);
  }

 private:
  /// Each lane calls `visit(group, previous, end)` for every 32nd group.
  template <class Visit>
  __device__ void scan(const Visit& visit) const {
    const int lane = threadIdx.x % 32;
    GroupEnd last;
    auto ahead = static_cast<int>(offsets[lane]);
#pragma unroll 1
    for (int group = lane; group - lane < tiling.groups; group += 32) {
      int row = max(last.row, ahead);
      ahead = static_cast<int>(offsets[group + 32]);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) row = max(row, __shfl_up_sync(~0U, row, distance));
      const int above = __shfl_up_sync(~0U, row, 1);
      const int begin = lane == 0 ? last.row : above;
      const int tiles = tiling.rows_of_tiles(row - begin) * tiling.tiles_n;
      int total = tiles;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0U, total, distance);
        if (lane >= distance) total += earlier;
      }
      total += last.tile;
      if (group < tiling.groups) visit(group, GroupEnd{begin, total - tiles}, GroupEnd{row, total});
      last = {__shfl_sync(~0U, row, 31), __shfl_sync(~0U, total, 31)};
    }
  }
};

}  // namespace opsmith
