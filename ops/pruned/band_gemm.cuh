// The Hopper GEMM's pipeline for a weight in tiles. A piece of the output is one band by a slab of 256 rows
// of x, and its loop along K visits only that band's tiles. `Inputs` brings the columns of x that a tile
// needs.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "opsmith/device/band_deal.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/wgmma.cuh"
#include "turned_epilogue.cuh"

namespace opsmith::sparse {

using Ring = device::Pipeline<device::kMaxStages>;

inline constexpr int kSlabRows = 256;
inline constexpr int kProducerThreads = 128;

struct BandJob {
  TurnedOutput out;  ///< whose `call.b` has the weight's values
  TilesView tiles;
  BandDeal deal;
  int stages;
  bool in_place;  ///< the values are in the matrix's order and not the tiles', all of which are full or empty
};

template <int kHeight, int kWidth, class Inputs>
struct BandGemm {
  using Tile = device::SharedTile<kHeight, kWidth>;
  static constexpr int kStageBytes = Tile::kBytes + kSlabRows * kWidth * 2;
  /// A band of 64 is one warpgroup's, which stores it while the other multiplies the next.
  static constexpr bool kPingpong = kHeight == 64;

  static __device__ void produce(const BandJob& job, const Inputs& inputs, Ring& ring, char* stages) {
    device::RingPosition position;
    job.deal.for_each(job.tiles, [&](const Band& band) {
      if (band.round == 0) device::await_previous_kernel();
      typename Inputs::Reader reader(inputs, job.tiles, band);
      const int64_t line = int64_t{band.first} * kHeight;
      const uint16_t* values =
          job.out.call.b.at<uint16_t>({}) + (job.in_place ? job.tiles.starts[line] : line * kWidth);
      const int pitch = job.in_place ? band.count * kWidth : kWidth;
      const int rows = job.in_place && job.tiles.masks[line] == 0 ? 0 : kHeight;
#pragma unroll 1
      for (int i = 0; i < band.count; ++i, values += job.in_place ? kWidth : kHeight * kWidth) {
        char* stage = stages + position.stage * kStageBytes;
        reader.look_ahead();
        ring.wait_until_empty(position);
        reader.fetch(ring, position, stage + Tile::kBytes);
        Tile{stage}.template fetch<kProducerThreads>(values, pitch, rows, kWidth);
        ring.arrive_after_copies(position);
        position.advance(job.stages);
      }
    });
    cute::cp_async_wait<0>();
  }

  static __device__ void consume(const BandJob& job, Ring& ring, char* stages, int group) {
    using cutlass::arch::NamedBarrier;
    using Sums = device::Accumulators<1, kSlabRows>;
    const int own_unit = kPingpong ? 0 : 64 * group;
    device::StageReader reader{.pipeline = ring,
                               .a = stages + own_unit * kWidth * 2,
                               .b = stages + Tile::kBytes,
                               .stage_bytes = kStageBytes,
                               .stages = job.stages,
                               .cluster = 1};
    TurnedEpilogue<Sums> epilogue(job.out, stages + job.stages * kStageBytes, group);
    device::await_previous_kernel();
    job.deal.for_each(job.tiles, [&](const Band& band) {
      if (kPingpong && band.round % 2 != group) return reader.position.skip(band.count, job.stages);
      epilogue.begin(band.index * kHeight + own_unit, band.group * kSlabRows);
      if (kPingpong && band.round > 0) NamedBarrier::sync(256, group);
      reader.k_blocks = band.count;
      Sums sums;
      const auto multiply_as = [&]<class T>(T) {
        using Mma = device::Wgmma<T, T, float, kSlabRows, device::Major::K, Inputs::kMajor, kWidth * 2>;
        device::multiply<Mma>(reader, sums.values, [&] {
          if (kPingpong && !band.last) NamedBarrier::arrive(256, 1 - group);
        });
      };
      job.out.call.a.dtype == DType::bfloat16 ? multiply_as(cute::bfloat16_t{}) : multiply_as(cute::half_t{});
      epilogue.finish(sums);
    });
    epilogue.drain();
  }
};

template <int kHeight, int kWidth, class Inputs>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_bands(const __grid_constant__ BandJob job,
                                                  const __grid_constant__ Inputs inputs) {
  using Body = BandGemm<kHeight, kWidth, Inputs>;
  extern __shared__ __align__(1024) char shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x < job.stages)
    ring.initialize(threadIdx.x, Body::kPingpong ? 4 : 8, kProducerThreads + Inputs::kArrivals);
  __syncthreads();
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    Body::produce(job, inputs, ring, shared + device::kStagesOffset);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Body::consume(job, ring, shared + device::kStagesOffset, warpgroup - 1);
  }
}

/// The part of a plan that launches one of those kernels.
template <class Inputs>
class BandLaunch {
 public:
  using Kernel = void (*)(BandJob, Inputs);

  BandLaunch(Planner& planner, const Gemm& gemm, Cut cut, const TileCount& count, Kernel kernel)
      : kernel_(kernel) {
    constexpr int kBesideStages = device::kStagesOffset + TurnedOutput::kSharedBytes;
    const Gpu& gpu = planner.context().gpu();
    const int stage_bytes = (cut.height + kSlabRows) * cut.width * 2;
    stages_ = std::min((gpu.shared_memory_per_block - kBesideStages) / stage_bytes, device::kMaxStages);
    deal_ = BandDeal::fairest(count, ceil_div(gemm.m, kSlabRows), gpu.multiprocessors,
                              1.5 * cut.height / cut.width);
    grid_ = {deal_.blocks, device::kHopperThreads, kBesideStages + stages_ * stage_bytes};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel));
  }

  void operator()(const Context& context, const TurnedOutput& out, const TilesView& tiles, bool in_place,
                  const Inputs& inputs) const {
    device::launch(context, grid_, kernel_, {out, tiles, deal_, stages_, in_place}, inputs);
  }

 private:
  Kernel kernel_;
  int stages_;
  BandDeal deal_;
  device::Grid grid_;
};

}  // namespace opsmith::sparse
