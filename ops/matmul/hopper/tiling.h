#pragma once

#include <algorithm>

#include "../../common/pack.h"
#include "../passes/split_k.h"
#include "opsmith/cuda/hopper_plan.h"
#include "opsmith/device/hopper_parameters.h"

namespace opsmith::hopper {

/// What the Hopper GEMM decides before it picks a tile: operand order, arithmetic and packing. The
/// constructor declines what the kernel can't do.
struct Product {
  Product(const Problem& problem, bool swap);

  bool promotes() const { return math == device::Math::split || is_fp8(gemm.a.dtype); }
  /// The number of K tiles, before any split.
  int64_t k_tiles() const {
    return ceil_div(a.matrix().columns * size_of(gemm.a.dtype), device::kSwizzleBytes);
  }

  /// The addend or residual, if it can be staged in the buffers of a 16-bit result.
  device::SourceLoad source_load() const;

  Gemm gemm;
  device::Math math;
  Packing a, b, up;
  bool epilogue_fits;  ///< whether the kernel's own epilogue can do it all
};

/// One configuration.
struct Tiling {
  int tile_m;
  int tile_n;  ///< of the accumulators: a gated tile's output is half as wide
  bool pingpong;
  device::ClusterShape cluster_shape = device::ClusterShape::m1n1;
  int splits = 1;
  int stages = 2;
  bool swap;
  int raster_group = 0;  ///< rows of tiles; 0 keeps the tiles in flight near a square

  static Tiling from(const Config& config);
  Config config() const;
  /// The CTAs of a cluster, along M and along N.
  int cluster_m() const { return cluster_shape == device::ClusterShape::m2n1 ? 2 : 1; }
  int cluster_n() const { return cluster_shape == device::ClusterShape::m1n2 ? 2 : 1; }
};

/// The grid and the shared-memory sizes for one tiling of a product.
struct Schedule {
  Schedule(const Product& product, const Tiling& tiling, const Gpu& gpu);

  device::TileScheduler scheduler;
  int64_t tile_count;  ///< the scheduler's count, before narrowing
  int blocks;
  int k_tiles;  ///< for each tile
  int64_t waves;
  int stage_bytes;
  int subtiles;        ///< that a warp stores for each tile, a buffer each
  bool allows_halves;  ///< whether float32 may be split into float16 parts, whose K has no padding to spare
  bool second_pass;    ///< whether a SplitKPass applies the epilogue

  int wanted_buffers() const { return std::min(subtiles, device::kMaxBuffers); }
  /// The stages that fit in this much shared memory beside so many buffers for each warp.
  int stages_within(int bytes, int buffers) const;
  /// The buffers that fit beside so many stages.
  int buffers_within(int bytes, int stages) const;
  int shared_bytes(int stages, int buffers) const;
};

/// The shared memory that leaves room on the SM for a block of the next kernel.
inline int half_of_shared_memory(const Gpu& gpu) { return (gpu.shared_memory_per_block - 1024) / 2; }

/// Why a kernel's shape doesn't suit a product, or null if it does.
const char* mismatch(const Product& product, const device::HopperKernel& kernel);

/// The cost of a tiling, with operands that aren't in L2.
Cost cost_of(const Problem& problem, const Product& product, const Tiling& tiling);

}  // namespace opsmith::hopper
