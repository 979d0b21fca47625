// The Hopper GEMM's pipeline for a weight in bundles. A piece of the output is one bundle by a slab of 256
// rows of x. A warpgroup takes each half of it, and skips the steps that have nothing there. A warp of the
// producer copies each quarter's values, and `Inputs` brings the columns of x.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "bundles.h"
#include "estimate.h"
#include "opsmith/device/band_deal.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/wgmma.cuh"
#include "turned_epilogue.cuh"

namespace opsmith::sparse {

inline constexpr int kSlabRows = 256;
inline constexpr int kProducerThreads = 128;
inline constexpr auto kNoHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

struct BundleJob {
  TurnedOutput out;  ///< whose `call.b` has the weight's values
  BundlesView bundles;
  BandDeal deal;
  int stages;
};

/// Of a step `side` columns wide: the bundle's values, and then the slab's part of x.
OPSMITH_HOST_DEVICE constexpr int bundle_stage_bytes(int side) {
  return (kBundleUnits + kSlabRows) * side * 2;
}

template <int kSide, class Inputs>
struct BundleGemm {
  using Values = device::SharedTile<kBundleUnits, kSide>;
  static constexpr int kStageBytes = bundle_stage_bytes(kSide);

  struct Header {
    device::Pipeline<device::kMaxStages> ring;
    /// With every 32nd step come those of the 32 in which each half has work, as bits.
    uint32_t busy[device::kMaxStages][2];
  };

  const BundleJob& job;
  Header& header;
  char* stages;

  __device__ void fetch_values(char* stage, int source, int pitch) const {
    constexpr int kRowsAtOnce = 32 / Values::kChunks;
    const int row = threadIdx.x % 32 / Values::kChunks;
    const int column = threadIdx.x % Values::kChunks * 8;
    const auto* from =
        job.out.call.b.at<cute::uint128_t>({}) + (source < 0 ? 0 : source + (row * pitch + column) / 8);
#pragma unroll
    for (int down = 0; down < kQuarterUnits; down += kRowsAtOnce) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
          *from, Values{stage + threadIdx.x / 32 * Values::kBytes / 4}.chunk(row + down, column),
          source >= 0);
      from += source < 0 ? 0 : kRowsAtOnce * pitch / 8;
    }
  }

  __device__ void produce(const Inputs& inputs) const {
    const int quarter = threadIdx.x / 32;
    device::RingPosition position;
    device::await_previous_kernel();
    job.deal.for_each(job.bundles, blockIdx.x, [&](const Band& bundle) {
      typename Inputs::Reader reader(inputs, bundle);
      const int pitch = job.bundles.quarters[4 * bundle.index + quarter].pitch;
      int lefts = 0, sources = 0;  // a lane has each of 32 steps
      uint32_t busy[2] = {};
#pragma unroll 1
      for (int i = 0; i < bundle.count; ++i, position.advance(job.stages)) {
        if (i % 32 == 0) {
          const auto& step =
              job.bundles.steps[bundle.first + min(i + static_cast<int>(threadIdx.x % 32), bundle.count - 1)];
          lefts = step.left, sources = step.sources[quarter];
          busy[0] = __ballot_sync(~0u, step.halves & 1), busy[1] = __ballot_sync(~0u, step.halves & 2);
        }
        const int left = __shfl_sync(~0u, lefts, i % 32);
        const int source = __shfl_sync(~0u, sources, i % 32);
        char* stage = stages + position.stage * kStageBytes;
        header.ring.wait_until_empty(position);
        if (threadIdx.x == 0) {
          if (i % 32 == 0) header.busy[position.stage][0] = busy[0], header.busy[position.stage][1] = busy[1];
          header.ring.expect(position, left == kGathered ? 0 : kStageBytes - Values::kBytes);
        }
        reader.fetch(left, stage + Values::kBytes, header.ring.arrival_barrier(position));
        if ((quarter < 2 ? busy[0] : busy[1]) >> i % 32 & 1) fetch_values(stage, source, pitch);
        header.ring.arrive_after_copies(position);
      }
    });
    cute::cp_async_wait<0>();
  }

  __device__ void consume(int half) const {
    using Sums = device::Accumulators<1, kSlabRows>;
    device::StageReader reader{.pipeline = header.ring,
                               .a = stages + half * Values::kBytes / 2,
                               .b = stages + Values::kBytes,
                               .stage_bytes = kStageBytes,
                               .stages = job.stages};
    const int thread = threadIdx.x - kProducerThreads;
    TurnedEpilogue<Sums, kSide> epilogue(job.out, stages + job.stages * kStageBytes, thread);
    device::await_previous_kernel();
    job.deal.for_each(job.bundles, blockIdx.x, [&](const Band& bundle) {
      epilogue.begin(
          job.bundles.quarters[4 * bundle.index + thread / (2 * kSide) * kSide / kQuarterUnits].top,
          bundle.group * kSlabRows);
      Sums sums{};
      const auto multiply_as = [&]<class T>(T) {
        using Mma = device::Wgmma<T, T, float, kSlabRows, device::Major::K, Inputs::kMajor, kSide * 2>;
        const Mma mma(reader);
        uint32_t busy = 0;
#pragma unroll 1
        for (int i = 0; i < bundle.count; ++i, busy >>= 1) {
          const int stage = reader.acquire();
          if (i % 32 == 0) busy = __shfl_sync(~0u, header.busy[stage][thread / 128], 0);
          if (busy & 1) {
            cutlass::arch::fence_view_async_shared();  // WGMMA reads by another proxy than cp.async wrote
            Mma::fence(sums.values[0]);
            cute::warpgroup_arrive();
            mma.multiply(sums.values[0], 0, stage, stage, true);
            cute::warpgroup_commit_batch();
            cute::warpgroup_wait<0>();
            Mma::fence(sums.values[0]);
          }
          header.ring.release_own(stage);
        }
      };
      job.out.call.a.dtype == DType::bfloat16 ? multiply_as(cute::bfloat16_t{}) : multiply_as(cute::half_t{});
      epilogue.finish(sums);
    });
    epilogue.drain();
  }
};

template <int kSide, class Inputs>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_bundles(const __grid_constant__ BundleJob job,
                                                    const __grid_constant__ Inputs inputs) {
  using Body = BundleGemm<kSide, Inputs>;
  extern __shared__ __align__(1024) char shared[];
  const Body body{job, *reinterpret_cast<typename Body::Header*>(shared), shared + device::kStagesOffset};
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x < job.stages)
    body.header.ring.initialize(threadIdx.x, device::kConsumerWarps, kProducerThreads + 1);
  __syncthreads();
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    body.produce(inputs);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    body.consume(warpgroup - 1);
  }
}

/// The part of a plan that launches one of those kernels.
template <class Inputs>
class BundleLaunch {
 public:
  using Kernel = void (*)(BundleJob, Inputs);

  static double seconds(const Problem& problem, const Bundling& bundling) {
    const int64_t slabs = ceil_div(Gemm(problem).m, kSlabRows);
    const Cut cut = bundling.cut;
    double rows = 0;
    for (const Bundling::Step& step : bundling.steps) {
      // L2 gives less for gathered columns, and for rows of half a line.
      rows += kSlabRows * (step.left == kGathered ? 1.3 : cut.width < 64 ? 1.2 : 1);
      for (const int32_t tile : step.tiles) rows += tile < 0 ? 0 : cut.height;
    }
    return estimate::through_l2(problem, rows * static_cast<double>(slabs * cut.width * 2),
                                slabs * std::ssize(bundling.lengths()));
  }

  BundleLaunch(Planner& planner, const Gemm& gemm, const Bundling& bundling, Kernel kernel)
      : kernel_(kernel) {
    constexpr int kBesideStages = device::kStagesOffset + TurnedOutput::kSharedBytes;
    const Gpu& gpu = planner.context().gpu();
    const int side = bundling.cut.width;
    const int stage_bytes = bundle_stage_bytes(side);
    fixed_.stages = std::min((gpu.shared_memory_per_block - kBesideStages) / stage_bytes, device::kMaxStages);
    fixed_.deal =
        BandDeal::fairest(bundling.lengths(), ceil_div(gemm.m, kSlabRows), gpu.multiprocessors, 192.0 / side);
    grid_ = {fixed_.deal.blocks, device::kHopperThreads, kBesideStages + fixed_.stages * stage_bytes};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel));
  }

  void operator()(const Context& context, const TurnedOutput& out, const BundlesView& bundles,
                  const Inputs& inputs) const {
    BundleJob job = fixed_;
    job.out = out;
    job.bundles = bundles;
    device::launch(context, grid_, kernel_, job, inputs);
  }

 private:
  Kernel kernel_;
  BundleJob fixed_{};
  device::Grid grid_{};
};

}  // namespace opsmith::sparse
