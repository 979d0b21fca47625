// The Hopper GEMM. Blocks are persistent, and their warps are specialised: one warpgroup asks TMA
// for operand tiles, stage after stage, and two more multiply them and store the results.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "opsmith/device/epilogue.cuh"
#include "opsmith/device/mainloop.cuh"
#include "opsmith/device/pdl.cuh"
#include "opsmith/device/tile_loader.cuh"

namespace opsmith::device {

/// What the producer and the consumers agree on.
template <int kColumns>
struct BlockState {
  const HopperParameters& p;
  char* shared;

  __device__ Pipeline& pipeline() const { return *reinterpret_cast<Pipeline*>(shared); }
  __device__ char* first_stage() const { return shared + kHeaderBytes; }
  __device__ int a_bytes() const { return p.tile_m * kSwizzleBytes; }
  __device__ int stage_bytes() const { return a_bytes() + kColumns * kSwizzleBytes; }
  __device__ char* buffers(int warp) const {
    return first_stage() + p.stages * stage_bytes() + warp * p.buffers * kBufferBytes;
  }
  /// Of the output. A gated tile spends half its columns on each weight.
  __device__ int tile_n() const { return p.call.gated ? kColumns / 2 : kColumns; }

  __device__ int cluster_size() const { return p.scheduler.cluster_size(); }
  __device__ int cta_rank() const { return blockIdx.x & (cluster_size() - 1); }
  __device__ uint32_t first_tile() const { return blockIdx.x >> (cluster_size() - 1); }
  __device__ uint32_t tile_step() const { return gridDim.x >> (cluster_size() - 1); }

  __device__ BatchIndex batch(const Tile& tile) const {
    const auto [outer, inner] = p.inner_batches.divmod(tile.batch);
    return {outer, inner};
  }
};

/// One thread of each of the producer's four warps runs this. The first also keeps the barriers' accounts.
template <int kColumns>
__device__ void produce(const BlockState<kColumns>& block, int warp) {
  const HopperParameters& p = block.p;
  TileLoader loader(p, warp, block.cta_rank());
  if (loader.idle() && warp > 0) return;
  PipelineState state;
  for (uint32_t index = block.first_tile(); index < p.scheduler.count; index += block.tile_step()) {
    const Tile tile = p.scheduler.tile(index, block.cta_rank());
    loader.begin_tile(block.batch(tile), loader.loads_b() ? tile.n * block.tile_n() : tile.m * p.tile_m);
    const int first_k = tile.split * p.k_tiles * p.tile_k;
    if (index == block.first_tile()) {
      // Memory would idle while the previous kernel ends. Blocks that share an operand ask for different
      // parts.
      const auto sharers = static_cast<int>(loader.loads_b() ? p.scheduler.tiles_m : p.scheduler.tiles_n);
      int k_tile = loader.loads_b() ? tile.m : tile.n;
#pragma unroll 1
      for (int i = 0; i < p.prefetched && k_tile < p.k_tiles; ++i, k_tile += sharers)
        loader.prefetch(first_k + k_tile * p.tile_k);
      pdl_wait();
    }
#pragma unroll 1
    for (int left = p.k_tiles, k = first_k; left > 0; --left, k += p.tile_k) {
      char* stage = block.first_stage() + state.stage * block.stage_bytes();
      block.pipeline().producer_acquire(state);
      if (warp == 0) block.pipeline().producer_expect_bytes(state, block.stage_bytes());
      loader.copy(k, stage, block.pipeline().full_barrier(state));
      state.advance(p.stages);
    }
  }
  if (warp > 0 || block.cluster_size() == 1) return;
    // The other block's consumers signal our barriers, which must exist until they have.
#pragma unroll 1
  for (int i = 0; i < p.stages; ++i, state.advance(p.stages)) block.pipeline().producer_acquire(state);
}

template <class Math, class Acc, class Functor>
__device__ void consume(const BlockState<Acc::kColumns>& block, int warp, const Functor& functor) {
  using cutlass::arch::NamedBarrier;
  const HopperParameters& p = block.p;
  const int group = warp / 4;
  // Cooperating consumers share each tile by rows. Ping-pong ones take whole tiles in turn.
  const int group_row = p.pingpong ? 0 : group * 64 * Acc::kSlices;
  const uint32_t step = block.tile_step() * (p.pingpong ? 2 : 1);
  PipelineConsumer consumer{block.pipeline(),
                            block.first_stage() + group_row * kSwizzleBytes,
                            block.first_stage() + block.a_bytes(),
                            block.stage_bytes(),
                            p.stages,
                            block.cluster_size(),
                            p.k_tiles};
  FragmentStore store(p, block.buffers(warp));
  pdl_wait();

  for (uint32_t index = block.first_tile() + (p.pingpong ? group * block.tile_step() : 0);
       index < p.scheduler.count; index += step) {
    const Tile tile = p.scheduler.tile(index, block.cta_rank());
    const Fragment<Acc::kSubtileColumns> corner{
        .batch = p.partial_sums ? BatchIndex{tile.split, tile.batch} : block.batch(tile),
        .first_row = tile.m * p.tile_m + group_row + 16 * (warp % 4),
        .first_column = tile.n * block.tile_n(),
        .rows = static_cast<int>(p.call.m),
        .columns = static_cast<int>(p.call.n),
        .lane = static_cast<int>(threadIdx.x % 32)};
    TileEpilogue<Acc, Math::kScaled, Functor> epilogue(p, store, corner);

    if (p.pingpong && index != block.first_tile()) {
      consumer.state.skip(p.k_tiles, p.stages);
      NamedBarrier::sync(256, group);
    }
    Acc acc;
    Math::run(p, consumer, acc, [&] {
      if (p.pingpong && index + block.tile_step() < p.scheduler.count) NamedBarrier::arrive(256, 1 - group);
    });
    epilogue.finish(acc, functor);
  }
  store.drain();
}

template <class Math, int kSlices, int kColumns, class Functor>
__global__ __launch_bounds__(kHopperThreads, fits_two_ctas(64 * kSlices, kColumns) ? 2 : 1) void hopper_gemm(
    const __grid_constant__ HopperParameters p, const __grid_constant__ Functor functor) {
  extern __shared__ __align__(1024) char shared[];
  const BlockState<kColumns> block{p, shared};
  const int warp =
      __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform
  if (threadIdx.x < p.stages)
    block.pipeline().initialize(threadIdx.x, (p.pingpong ? 4 : 8) * block.cluster_size());
  if (threadIdx.x == 32) {
    prefetch_tensor_map(p.a);
    prefetch_tensor_map(p.b);
    if (p.tma_store) prefetch_tensor_map(p.out);
  }
  if (block.cluster_size() > 1) {
    cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
    cute::cluster_wait();
  }
  __syncthreads();

  // The consumers get the registers that the producer has no use for.
  constexpr bool kShared = fits_two_ctas(64 * kSlices, kColumns);
  constexpr bool kMoveRegisters = kSlices * kColumns >= (kShared ? 48 : 128);
  if (warp >= kConsumerWarps) {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_dealloc<kShared ? 32 : 40>();
    if (cute::elect_one_sync()) produce(block, warp - kConsumerWarps);
  } else {
    if constexpr (kMoveRegisters) cutlass::arch::warpgroup_reg_alloc<kShared ? 104 : 232>();
    consume<Math, Accumulators<kSlices, kColumns>>(block, warp, functor);
  }
}

}  // namespace opsmith::device
