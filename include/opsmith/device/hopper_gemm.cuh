// The Hopper GEMM. Blocks are persistent, and their warps are specialised: one thread asks the copy engine
// for operand tiles, stage after stage, and two warpgroups multiply them and store the results.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "opsmith/device/fragment_store.cuh"
#include "opsmith/device/hopper_math.cuh"
#include "opsmith/device/hopper_plan.h"
#include "opsmith/device/launch.h"

namespace opsmith::device {

/// What the producer and the consumers agree on.
template <int kColumns>
struct BlockState {
  const HopperParameters& p;
  char* shared;

  __device__ Pipeline<kMaxStages>& pipeline() const {
    return *reinterpret_cast<Pipeline<kMaxStages>*>(shared);
  }
  __device__ char* first_stage() const { return shared + kStagesOffset; }
  __device__ int a_bytes() const { return p.tile_m * kBlockBytes; }
  __device__ int stage_bytes() const { return a_bytes() + kColumns * kBlockBytes; }
  /// Of the output. A gated tile spends half its columns on each weight.
  __device__ int tile_n() const { return p.call.gated ? kColumns / 2 : kColumns; }

  __device__ int cluster() const { return p.scheduler.cluster(); }
  __device__ int place_in_pair() const { return blockIdx.x & (cluster() - 1); }
  __device__ uint32_t first_tile() const { return blockIdx.x >> (cluster() - 1); }
  __device__ uint32_t tile_step() const { return gridDim.x >> (cluster() - 1); }

  __device__ BatchIndex batch(const Tile& tile) const {
    const auto inner = static_cast<uint32_t>(p.call.inner_batches);
    return {static_cast<uint32_t>(tile.batch) / inner, static_cast<uint32_t>(tile.batch) % inner};
  }
};

/// Copies one operand's tile into a stage. A gated product takes its second piece from the second weight.
struct TileLoader {
  const TensorMap* map;
  const TensorMap* second_map;
  OperandLoad load;
  int first_row;
  int inner;
  int outer;

  __device__ TileLoader(const TensorMap& map, const TensorMap* second_map, const OperandLoad& load,
                        const MatrixView& view, BatchIndex batch, int first_row)
      : map(&map),
        second_map(second_map),
        load(load),
        first_row(first_row),
        inner(view.batch_strides.inner ? static_cast<int>(batch.inner) : 0),
        outer(view.batch_strides.outer ? static_cast<int>(batch.outer) : 0) {}

  __device__ void copy(int k, char* stage, uint64_t* barrier, int place_in_pair) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    constexpr uint16_t kBothBlocks = 0b11;
#pragma unroll 1
    for (int piece = load.shared ? place_in_pair : 0; piece < load.pieces; piece += load.shared ? 2 : 1) {
      const bool second = second_map && piece > 0;
      const int row = first_row + (second ? 0 : piece * load.piece_rows);
      const int x = load.mn_major ? row : k;
      const int y = load.mn_major ? k : row;
      const TensorMap* from = second ? second_map : map;
      char* to = stage + piece * load.piece_rows * kBlockBytes;
      if (load.shared) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(from, barrier, kBothBlocks, kHint, to, x, y, inner, outer);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(from, barrier, kHint, to, x, y, inner, outer);
      }
    }
  }
};

template <int kColumns>
__device__ void produce(const BlockState<kColumns>& block) {
  const HopperParameters& p = block.p;
  RingPosition position;
  for (uint32_t index = block.first_tile(); index < p.scheduler.count; index += block.tile_step()) {
    const Tile tile = p.scheduler.tile(index, block.place_in_pair());
    const BatchIndex batch = block.batch(tile);
    const TileLoader a(p.a, nullptr, p.a_load, p.call.a, batch, tile.m * p.tile_m);
    const TileLoader b(p.b, p.call.gated ? &p.up : nullptr, p.b_load, p.call.b, batch,
                       tile.n * block.tile_n());
    if (index == block.first_tile()) await_previous_kernel();
#pragma unroll 1
    for (int k_block = tile.split * p.k_blocks; k_block < (tile.split + 1) * p.k_blocks; ++k_block) {
      block.pipeline().wait_until_empty(position);
      uint64_t* barrier = block.pipeline().expect(position, block.stage_bytes());
      char* stage = block.first_stage() + position.stage * block.stage_bytes();
      a.copy(k_block * p.k_step, stage, barrier, block.place_in_pair());
      b.copy(k_block * p.k_step, stage + block.a_bytes(), barrier, block.place_in_pair());
      position.advance(p.stages);
    }
  }
  // The other block's consumers signal our barriers, which must exist until they have.
  for (int i = 0; i < p.stages && block.cluster() > 1; ++i, position.advance(p.stages)) {
    block.pipeline().wait_until_empty(position);
  }
}

template <class Math, class Sums, class Functor>
__device__ void consume(const BlockState<Sums::kColumns>& block, int warp, const Functor& functor) {
  using cutlass::arch::NamedBarrier;
  const HopperParameters& p = block.p;
  const int group = warp / 4;
  // Cooperating consumers share each tile by rows. Ping-pong ones take whole tiles in turn.
  const int group_row = p.pingpong ? 0 : group * 64 * Sums::kSlices;
  const uint32_t step = block.tile_step() * (p.pingpong ? 2 : 1);
  StageReader reader{block.pipeline(),
                     block.first_stage() + group_row * kBlockBytes,
                     block.first_stage() + block.a_bytes(),
                     block.stage_bytes(),
                     p.stages,
                     block.cluster(),
                     p.k_blocks};
  FragmentStore store(p, block.shared + kStagingOffset + warp * kStagingBytesPerWarp);
  await_previous_kernel();

  for (uint32_t index = block.first_tile() + (p.pingpong ? group * block.tile_step() : 0);
       index < p.scheduler.count; index += step) {
    const Tile tile = p.scheduler.tile(index, block.place_in_pair());
    Sums sums;
    const auto fragment = [&](int slice) {
      return Fragment<Sums::kColumns>{sums.values[slice],
                                      p.partial_sums ? BatchIndex{tile.split, tile.batch} : block.batch(tile),
                                      tile.m * p.tile_m + group_row + 64 * slice + 16 * (warp % 4),
                                      tile.n * block.tile_n(),
                                      static_cast<int>(p.call.m),
                                      static_cast<int>(p.call.n)};
    };
#pragma unroll
    for (int slice = 0; slice < Sums::kSlices; ++slice) {
      fragment(slice).prefetch(p.call.residual.data ? p.call.residual : p.call.addend);
    }

    if (p.pingpong && index != block.first_tile()) {
      reader.position.skip(p.k_blocks, p.stages);
      NamedBarrier::sync(256, group);
    }
    Math::run(p, reader, sums, [&] {
      if (p.pingpong && index + block.tile_step() < p.scheduler.count) NamedBarrier::arrive(256, 1 - group);
    });

#pragma unroll
    for (int slice = 0; slice < Sums::kSlices; ++slice) {
      const auto part = fragment(slice);
      if (part.first_row >= part.rows || part.first_column >= part.columns) continue;
      apply_epilogue<Math::kScaled>(p, part, functor);
      store.store(part, block.tile_n());
    }
  }
  store.drain();
}

template <class Math, int kSlices, int kColumns, class Functor>
__global__ __launch_bounds__(kHopperThreads, 1) void hopper_gemm(const __grid_constant__ HopperParameters p,
                                                                 const __grid_constant__ Functor functor) {
  extern __shared__ __align__(1024) char shared[];
  const BlockState<kColumns> block{p, shared};
  const int warp =
      __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform
  if (threadIdx.x < p.stages)
    block.pipeline().initialize(threadIdx.x, (p.pingpong ? 4 : 8) * block.cluster());
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.a));
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.b));
    if (p.tma_store) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.out));
  }
  if (block.cluster() > 1) {
    cute::cluster_sync();
  } else {
    __syncthreads();
  }

  // Wide tiles need the registers that the producer has no use for.
  constexpr bool kMoveRegisters = kSlices * kColumns >= 128;
  if (warp >= kConsumerWarps) {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kConsumerWarps && cute::elect_one_sync()) produce(block);
  } else {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    consume<Math, Accumulators<kSlices, kColumns>>(block, warp, functor);
  }
}

/// Compiles the kernel in which each consumer warpgroup sums kRows × kColumns.
template <class Math, int kRows, int kColumns, class Functor = NoFunctor>
HopperKernel hopper_kernel() {
  return {kRows, kColumns, reinterpret_cast<const void*>(hopper_gemm<Math, kRows / 64, kColumns, Functor>)};
}

}  // namespace opsmith::device
