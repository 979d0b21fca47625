// The Hopper GEMM with a scheduler for groups.
//
// TMA clips only at a tensor's edges, so a ragged operand is described as a batch of windows of T rows, each
// one row after the last. A result's window `end` stops at row `end`, and stores past it are dropped. An
// input's window `begin` starts at row `begin`, and loads before it give zeros. Loads can't use the first
// kind, since its base address lies outside the tensor.
#pragma once

#include "grouped.h"
#include "opsmith/device/hopper_gemm.cuh"
#include "scheduler.h"

namespace opsmith::grouped {

struct GroupParameters {
  Offsets offsets;
  GroupTiling tiling;  ///< its tiles along N count clusters
  int table;           ///< where the ends lie in shared memory; the count of tiles follows them
};

template <int kColumns>
struct HopperGrouped : device::HopperGemm<device::HalfMath, 1, kColumns, device::NoFunctor> {
  using Dense = device::HopperGemm<device::HalfMath, 1, kColumns, device::NoFunctor>;
  using Acc = typename Dense::Acc;
  static constexpr device::Roles kRoles{.loader_warps = 4, .elect_one = true};

  const GroupParameters& g;

  struct Work : GroupTile {
    bool is_first, has_next;
  };

  __device__ int* ends() const { return reinterpret_cast<int*>(this->shared + g.table); }
  __device__ bool splits_terms() const { return g.tiling.tiles_m > 0; }
  /// The group's first row, in the window that ends with it.
  __device__ int start_of(const Work& work) const {
    return static_cast<int>(g.offsets.limit) - (work.end - work.begin);
  }
  /// An empty group takes one stage of zeros.
  __device__ int k_tiles_of(const Work& work) const {
    return splits_terms() ? max((work.end - work.begin + 63) / 64, 1) : this->p.k_tiles;
  }

  __device__ void initialize() const {
    Dense::initialize();
    if (threadIdx.x / 32 != 2) return;
    device::pdl_wait();
    const int lane = threadIdx.x % 32;
    int last = 0;
    int rows_of_tiles = 0;
#pragma unroll 2
    for (int first = 0; first < g.tiling.groups; first += 32) {
      const bool is_group = first + lane < g.tiling.groups;
      int end = max(last, is_group ? static_cast<int>(g.offsets[first + lane]) : 0);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(~0U, end, distance));
      const int before = __shfl_up_sync(~0U, end, 1);
      if (is_group) {
        ends()[first + lane] = end;
        rows_of_tiles += g.tiling.rows_of_tiles(end - (lane == 0 ? last : before));
      }
      last = __shfl_sync(~0U, end, 31);
    }
    rows_of_tiles = __reduce_add_sync(~0U, rows_of_tiles);
    if (lane == 0) ends()[g.tiling.groups] = rows_of_tiles * g.tiling.tiles_n;
  }

  struct Tiles {
    const HopperGrouped& gemm;
    bool pingpong;
    int consumer;

    template <class Visit>
    __device__ void for_each(const Visit& visit) const {
      const int shift = gemm.cluster_size() - 1;
      const int clusters = gridDim.x >> shift;
      const int first = blockIdx.x >> shift;
      const int count = gemm.ends()[gemm.g.tiling.groups];
      GroupCursor cursor(gemm.g.tiling, gemm.ends());
#pragma unroll 1
      for (int index = first + (pingpong ? consumer * clusters : 0); index < count;
           index += clusters * (pingpong ? 2 : 1)) {
        Work work{cursor.tile(index), index == first, index + clusters < count};
        work.n = (work.n << shift) + (blockIdx.x & shift);
        visit(work);
      }
    }
  };
  __device__ Tiles scheduler(int consumer) const {
    return {*this, consumer != device::kProducer && this->p.pingpong, consumer};
  }

  struct Loader {
    const HopperGrouped& gemm;
    int warp;
    typename Dense::Loader dense{gemm, warp};

    __device__ bool idle() const { return dense.idle(); }
    __device__ void load(const Work& work) {
      const bool by_terms = gemm.splits_terms();
      // A tile that passes its group's last row reads the next group's, whose results are never stored.
      const int row = work.m * gemm.p.tile_m + (by_terms ? 0 : work.begin);
      const int length = work.end - work.begin;
      const int matrix = !by_terms ? work.group : length > 0 ? work.begin : 0;
      const int k_tiles = gemm.k_tiles_of(work);
      dense.boxes.begin_tile({0, matrix}, dense.boxes.loads_b() ? work.n * kColumns : row);
      // The last stage ends with the group, so the first starts before its window does.
      dense.fill_stages(k_tiles, by_terms ? length - k_tiles * gemm.p.tile_k : 0);
    }
    __device__ void drain() { dense.drain(); }
  };

  struct Mainloop {
    const HopperGrouped& gemm;
    int warp;
    typename Dense::Mainloop dense{gemm, warp};

    __device__ void run(const Work& work, Acc& acc) {
      const int row = work.m * gemm.p.tile_m + gemm.warpgroup_row(warp);
      if (gemm.splits_terms() || row < work.end - work.begin)
        return dense.multiply(work, gemm.k_tiles_of(work), acc);
      // A warpgroup that has no row leaves the tensor cores to the other.
      acc = {};
#pragma unroll 1
      for (int left = gemm.p.k_tiles; left > 0; --left) dense.consumer.release(dense.consumer.wait());
    }
  };

  struct Epilogue {
    const HopperGrouped& gemm;
    int warp;
    typename Dense::Epilogue dense{gemm, warp};

    __device__ auto begin(const Work& work) {
      const bool by_terms = gemm.splits_terms();
      const int row = work.m * gemm.p.tile_m + (by_terms ? 0 : gemm.start_of(work));
      return dense.begin_at({0, by_terms ? work.group : work.end}, row, work.n * kColumns);
    }

    /// It also fills the rows that no group has with zeros. Window T is the result itself.
    __device__ void drain() const {
      const GemmCall& call = gemm.p.call;
      const int64_t first = gemm.splits_terms() ? call.m : gemm.ends()[gemm.g.tiling.groups - 1];
#pragma unroll 1
      for (int64_t row = first + blockIdx.x * device::kConsumerWarps + warp; row < call.m;
           row += gridDim.x * device::kConsumerWarps) {
        for (int64_t column = threadIdx.x % 32; column < call.n; column += 32)
          store_as(call.out.data, call.out.dtype, call.out.offset({0, call.m}, row, column), 0.0F);
      }
      dense.drain();
    }
  };
};

template <int kColumns>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_grouped(const __grid_constant__ device::HopperParameters p,
                                                    const __grid_constant__ GroupParameters g) {
  extern __shared__ __align__(1024) char shared[];
  const device::NoFunctor functor;
  device::run_warp_specialized(HopperGrouped<kColumns>{{p, functor, shared}, g});
}

}  // namespace opsmith::grouped
