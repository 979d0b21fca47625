// The dense Hopper GEMM: persistent and warp-specialised, with TMA loads and WGMMA. Its consumers either
// cooperate on each tile, taking half its rows each, or alternate between tiles (ping-pong).
#pragma once

#include "opsmith/device/epilogue.cuh"
#include "opsmith/device/mainloop.cuh"
#include "opsmith/device/tile_loader.cuh"
#include "opsmith/device/warp_specialized.cuh"

namespace opsmith::device {

template <class Math, int kSlices, int kColumns, class Functor>
struct HopperGemm {
  using Acc = Accumulators<kSlices, kColumns>;
  static constexpr bool kTwoCtas = fits_two_ctas(64 * kSlices, kColumns);
  static constexpr bool kReallocates = kSlices * kColumns >= (kTwoCtas ? 48 : 128);
  static constexpr Roles kRoles{.producer_registers = !kReallocates ? 0
                                                      : kTwoCtas    ? 32
                                                                    : 40,
                                .consumer_registers = kTwoCtas ? 104 : 232,
                                .loader_warps = 4,
                                .elect_one = true,
                                .loader_calls_pdl_wait = true};

  const HopperParameters& p;
  const Functor& functor;
  char* shared;

  __device__ Pipeline& pipeline() const { return *reinterpret_cast<Pipeline*>(shared); }
  __device__ int a_bytes() const { return p.tile_m * kSwizzleBytes; }
  __device__ int stage_bytes() const { return a_bytes() + kColumns * kSwizzleBytes; }
  __device__ char* stage(int index) const { return shared + kHeaderBytes + index * stage_bytes(); }
  /// The width of an output tile. A gated tile spends half its accumulators on each weight.
  __device__ int tile_n() const { return p.call.gated ? kColumns / 2 : kColumns; }
  /// The first row, within a tile, of a consumer warp's warpgroup.
  __device__ int warpgroup_row(int warp) const { return p.pingpong ? 0 : warp / 4 * 64 * kSlices; }
  __device__ BatchIndex batch(const Tile& tile) const {
    const auto [outer, inner] = p.inner_batches.divmod(tile.batch);
    return {outer, inner};
  }

  /// A stage of float16 parts covers twice as much of K. The previous kernel decides on those.
  __device__ int k_tiles() const {
    if constexpr (std::is_same_v<Math, FloatMath>) {
      pdl_wait();
      return p.k_tiles >> int{Math::has_halves(p)};
    }
    return p.k_tiles;
  }

  __device__ int cluster_size() const { return p.scheduler.cluster_size(); }
  __device__ CtaTiles scheduler(int consumer) const {
    return {p.scheduler, consumer != kProducer && p.pingpong, consumer};
  }
  __device__ void initialize() const {
    pipeline().initialize(p.stages, (p.pingpong ? 4 : 8) * cluster_size());
    if (threadIdx.x != 32) return;
    prefetch_tensor_map(p.a);
    prefetch_tensor_map(p.b);
    if (p.tma_store) prefetch_tensor_map(p.out);
  }

  /// Warps 0 and 1 load A, and warps 2 and 3 load B. Warp 0 also announces each stage's bytes.
  struct Loader {
    const HopperGemm& gemm;
    int warp;
    const HopperParameters& p = gemm.p;
    TileLoader boxes{p, warp, static_cast<int>(blockIdx.x&(gemm.cluster_size() - 1))};
    PipelineState state;

    __device__ bool idle() const { return boxes.idle() && warp > 0; }

    template <class Work>
    __device__ void load(const Work& tile) {
      boxes.begin_tile(gemm.batch(tile), boxes.loads_b() ? tile.n * gemm.tile_n() : tile.m * p.tile_m);
      if (tile.is_first) {
        // Prefetch to L2 while the previous kernel ends. CTAs that share an operand take different K tiles.
        const auto sharers = static_cast<int>(boxes.loads_b() ? p.scheduler.tiles_m : p.scheduler.tiles_n);
        int k_tile = boxes.loads_b() ? tile.m : tile.n;
#pragma unroll 1
        for (int i = 0; i < p.prefetched && k_tile < p.k_tiles; ++i, k_tile += sharers)
          boxes.prefetch((tile.split * p.k_tiles + k_tile) * p.tile_k);
        pdl_wait();
      }
      const int k_tiles = gemm.k_tiles();
      fill_stages(k_tiles, tile.split * k_tiles * p.tile_k);
    }

    __device__ void fill_stages(int count, int k) {
#pragma unroll 1
      for (int left = count; left > 0; --left, k += p.tile_k) {
        char* stage = gemm.stage(state.stage);
        gemm.pipeline().producer_acquire(state);
        if (warp == 0) gemm.pipeline().producer_expect_bytes(state, gemm.stage_bytes());
        boxes.copy(k, stage, gemm.pipeline().full_barrier(state));
        state.advance(p.stages);
      }
    }

    __device__ void drain() {
      if (warp == 0 && gemm.cluster_size() > 1) gemm.pipeline().producer_tail(state, p.stages);
    }
  };

  struct Mainloop {
    const HopperGemm& gemm;
    int warp;
    const HopperParameters& p = gemm.p;
    PipelineConsumer consumer{gemm.pipeline(),
                              gemm.stage(0) + gemm.warpgroup_row(warp) * kSwizzleBytes,
                              gemm.stage(0) + gemm.a_bytes(),
                              gemm.stage_bytes(),
                              p.stages,
                              gemm.cluster_size(),
                              p.k_tiles};

    template <class Work>
    __device__ void run(const Work& tile, Acc& acc) {
      multiply(tile, gemm.k_tiles(), acc);
    }

    /// In ping-pong, a warpgroup skips the other's stages, and waits until the other has issued its WGMMAs.
    template <class Work>
    __device__ void multiply(const Work& tile, int k_tiles, Acc& acc) {
      using cutlass::arch::NamedBarrier;
      consumer.k_tiles = k_tiles;
      if (p.pingpong && !tile.is_first) {
        consumer.state.skip(consumer.k_tiles, p.stages);
        NamedBarrier::sync(kConsumerThreads, warp / 4);
      }
      Math::run(p, consumer, acc, [&] {
        if (p.pingpong && tile.has_next) NamedBarrier::arrive(kConsumerThreads, 1 - warp / 4);
      });
    }
  };

  struct Epilogue {
    const HopperGemm& gemm;
    int warp;
    const HopperParameters& p = gemm.p;
    int warpgroup_row = gemm.warpgroup_row(warp);
    FragmentStore store{p, gemm.stage(p.stages) + warp* p.buffers* kBufferBytes};

    __device__ auto begin(const Tile& tile) {
      return begin_at(p.partial_sums ? BatchIndex{tile.split, tile.batch} : gemm.batch(tile),
                      tile.m * p.tile_m, tile.n * gemm.tile_n());
    }
    __device__ TileEpilogue<Acc, Math::kScaled, Functor> begin_at(BatchIndex batch, int row, int column) {
      return {p,
              gemm.functor,
              store,
              {.batch = batch,
               .first_row = row + warpgroup_row + 16 * (warp % 4),
               .first_column = column,
               .rows = static_cast<int>(p.call.m),
               .columns = static_cast<int>(p.call.n),
               .lane = static_cast<int>(threadIdx.x % 32)}};
    }
    __device__ void drain() const { store.drain(); }
  };
};

template <class Math, int kSlices, int kColumns, class Functor>
__global__ __launch_bounds__(kHopperThreads, fits_two_ctas(64 * kSlices, kColumns) ? 2 : 1) void hopper_gemm(
    const __grid_constant__ HopperParameters p, const __grid_constant__ Functor functor) {
  extern __shared__ __align__(1024) char shared[];
  run_warp_specialized(HopperGemm<Math, kSlices, kColumns, Functor>{p, functor, shared});
}

}  // namespace opsmith::device
