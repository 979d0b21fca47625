// The Hopper GEMM. Blocks are persistent, and their warps are specialised: one warpgroup asks the copy engine
// for operand tiles, stage after stage, and two more multiply them and store the results.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "opsmith/device/epilogue.cuh"
#include "opsmith/device/hopper_math.cuh"
#include "opsmith/device/hopper_plan.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/tile_loader.cuh"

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
  __device__ char* buffers(int warp) const {
    return first_stage() + p.stages * stage_bytes() + warp * p.buffers * kBufferBytes;
  }
  /// Of the output. A gated tile spends half its columns on each weight.
  __device__ int tile_n() const { return p.call.gated ? kColumns / 2 : kColumns; }

  __device__ int cluster() const { return p.scheduler.cluster(); }
  __device__ int place_in_pair() const { return blockIdx.x & (cluster() - 1); }
  __device__ uint32_t first_tile() const { return blockIdx.x >> (cluster() - 1); }
  __device__ uint32_t tile_step() const { return gridDim.x >> (cluster() - 1); }

  __device__ BatchIndex batch(const Tile& tile) const {
    auto inner = static_cast<uint32_t>(tile.batch);
    const uint32_t outer = p.inner_batches.take_from(inner);
    return {outer, inner};
  }
};

/// One thread of each of the producer's four warps runs this. The first also keeps the barriers' accounts.
template <int kColumns>
__device__ void produce(const BlockState<kColumns>& block, int warp) {
  const HopperParameters& p = block.p;
  TileLoader loader(p, warp, block.place_in_pair());
  if (loader.idle() && warp > 0) return;
  RingPosition position;
  for (uint32_t index = block.first_tile(); index < p.scheduler.count; index += block.tile_step()) {
    const Tile tile = p.scheduler.tile(index, block.place_in_pair());
    loader.begin_tile(block.batch(tile), loader.loads_b() ? tile.n * block.tile_n() : tile.m * p.tile_m);
    const int first_k = tile.split * p.k_blocks * p.k_step;
    if (index == block.first_tile()) {
      // Memory would idle while the kernel before ends. Blocks that share an operand ask for different parts.
      const auto sharers = static_cast<int>(loader.loads_b() ? p.scheduler.tiles_m : p.scheduler.tiles_n);
      int k_block = loader.loads_b() ? tile.m : tile.n;
#pragma unroll 1
      for (int i = 0; i < p.prefetched && k_block < p.k_blocks; ++i, k_block += sharers)
        loader.prefetch(first_k + k_block * p.k_step);
      await_previous_kernel();
    }
#pragma unroll 1
    for (int left = p.k_blocks, k = first_k; left > 0; --left, k += p.k_step) {
      char* stage = block.first_stage() + position.stage * block.stage_bytes();
      block.pipeline().wait_until_empty(position);
      if (warp == 0) block.pipeline().expect(position, block.stage_bytes());
      loader.copy(k, stage, block.pipeline().arrival_barrier(position));
      position.advance(p.stages);
    }
  }
  if (warp > 0 || block.cluster() == 1) return;
  // The other block's consumers signal our barriers, which must exist until they have.
#pragma unroll 1
  for (int i = 0; i < p.stages; ++i, position.advance(p.stages)) block.pipeline().wait_until_empty(position);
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
  FragmentStore store(p, block.buffers(warp));
  await_previous_kernel();

  for (uint32_t index = block.first_tile() + (p.pingpong ? group * block.tile_step() : 0);
       index < p.scheduler.count; index += step) {
    const Tile tile = p.scheduler.tile(index, block.place_in_pair());
    const Fragment<Sums::kPieceColumns> corner{
        .batch = p.partial_sums ? BatchIndex{tile.split, tile.batch} : block.batch(tile),
        .first_row = tile.m * p.tile_m + group_row + 16 * (warp % 4),
        .first_column = tile.n * block.tile_n(),
        .rows = static_cast<int>(p.call.m),
        .columns = static_cast<int>(p.call.n),
        .lane = static_cast<int>(threadIdx.x % 32)};
    TileEpilogue<Sums, Math::kScaled, Functor> epilogue(p, store, corner);

    if (p.pingpong && index != block.first_tile()) {
      reader.position.skip(p.k_blocks, p.stages);
      NamedBarrier::sync(256, group);
    }
    Sums sums;
    Math::run(p, reader, sums, [&] {
      if (p.pingpong && index + block.tile_step() < p.scheduler.count) NamedBarrier::arrive(256, 1 - group);
    });
    epilogue.finish(sums, functor);
  }
  store.drain();
}

template <class Math, int kSlices, int kColumns, class Functor>
__global__ __launch_bounds__(kHopperThreads, fits_twice(64 * kSlices, kColumns) ? 2 : 1) void hopper_gemm(
    const __grid_constant__ HopperParameters p, const __grid_constant__ Functor functor) {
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
    cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
    cute::cluster_wait();
  }
  __syncthreads();

  // The consumers get the registers that the producer has no use for.
  constexpr bool kShared = fits_twice(64 * kSlices, kColumns);
  constexpr bool kMoveRegisters = kSlices * kColumns >= (kShared ? 48 : 128);
  if (warp >= kConsumerWarps) {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_dealloc<kShared ? 32 : 40>();
    if (cute::elect_one_sync()) produce(block, warp - kConsumerWarps);
  } else {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_alloc<kShared ? 104 : 232>();
    consume<Math, Accumulators<kSlices, kColumns>>(block, warp, functor);
  }
}

/// Compiles the kernel in which each consumer warpgroup sums kRows × kColumns.
template <class Math, int kRows, int kColumns, class Functor = NoFunctor>
HopperKernel hopper_kernel() {
  return {kRows, kColumns, reinterpret_cast<const void*>(hopper_gemm<Math, kRows / 64, kColumns, Functor>)};
}

}  // namespace opsmith::device
