// The Hopper GEMM's pipeline for a weight in bundles. A piece of the output is one bundle by a slab of 256
// rows of x. A warpgroup takes each half of it, and skips the steps that have nothing there. A warp of the
// producer copies each quarter's values. The copy engine brings adjacent columns of x, and with `kGathers`
// the others come from a TurnedX.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "bundles.h"
#include "opsmith/device/band_deal.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/wgmma.cuh"
#include "turned_epilogue.cuh"
#include "turned_x.cuh"

namespace opsmith::sparse {

inline constexpr int kProducerThreads = 128;
inline constexpr auto kNoHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

struct BundleJob {
  TurnedOutput out;  ///< whose `call.b` has the weight's values
  device::TensorMap x;
  TurnedX turned;
  BundlesView bundles;
  BandDeal deal;
  int stages;
};

/// Of a step `side` columns wide: the bundle's values, and then the slab's part of x.
OPSMITH_HOST_DEVICE constexpr int bundle_stage_bytes(int side) {
  return (kBundleUnits + kSlabRows) * side * 2;
}

template <int kSide, bool kGathers>
struct BundleGemm {
  using Values = device::SharedTile<kBundleUnits, kSide>;
  static constexpr int kStageBytes = bundle_stage_bytes(kSide);
  static constexpr int kProducerBarrier = 4;  // after the epilogue's
  static constexpr int kNoSlab = -1;

  /// Which part of x a stage holds, and why.
  struct alignas(8) Label {
    int left;
    int slab_to_turn;
  };

  struct Header {
    device::Pipeline<device::kMaxStages> ring;
    /// With every 32nd step come those of the 32 in which each half has work, as bits.
    uint32_t busy[device::kMaxStages][2];
    Label labels[device::kMaxStages];
    int ticket;
  };

  const BundleJob& job;
  Header& header;
  char* stages;

  __device__ char* columns_in(int stage) const { return stages + stage * kStageBytes + Values::kBytes; }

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

  /// One thread labels an empty stage, and has the copy engine bring its columns if they are adjacent.
  __device__ void open_stage(device::RingPosition position, int slab, Label label) const {
    if constexpr (kGathers) header.labels[position.stage] = label;
    const bool adjacent = !kGathers || label.left != kGathered;
    header.ring.expect(position, adjacent ? kStageBytes - Values::kBytes : 0);
    if (adjacent)
      cute::SM90_TMA_LOAD_4D::copy(&job.x, header.ring.arrival_barrier(position), kNoHint,
                                   columns_in(position.stage), label.left, slab * kSlabRows, 0, 0);
  }

  /// Sends the consumers tiles to turn: a ticket's if this block owes one, and more until `needed` is ready.
  __device__ void produce_turns(device::RingPosition& position, bool owes, int needed) const {
    const TurnedX& x = job.turned;
#pragma unroll 1
    for (;; owes = false) {
      if (threadIdx.x == 0) {
        const int owed = owes ? x.take_ticket() : TurnedX::kNoTicket;
        header.ticket =
            owed != TurnedX::kNoTicket || needed == kNoSlab ? owed : x.take_ticket_or_await(needed);
      }
      __syncwarp();
      cutlass::arch::NamedBarrier::sync(kProducerThreads, kProducerBarrier);
      const int ticket = header.ticket;
      cutlass::arch::NamedBarrier::sync(kProducerThreads, kProducerBarrier);
      if (ticket == TurnedX::kNoTicket) return;
      const int slab = ticket / x.slab_tickets;
      int left = ticket % x.slab_tickets * x.ticket_columns;
#pragma unroll 1
      for (const int end = min(left + x.ticket_columns, x.columns); left < end; left += kSide) {
        header.ring.wait_until_empty(position);
        if (threadIdx.x == 0) open_stage(position, slab, {left, slab});
        header.ring.arrive_after_copies(position);
        position.advance(job.stages);
      }
    }
  }

  __device__ void produce() const {
    const int quarter = threadIdx.x / 32;
    device::RingPosition position;
    bool idle = true;
    device::await_previous_kernel();
    job.deal.for_each(job.bundles, blockIdx.x, [&](const Band& bundle) {
      const int pitch = job.bundles.quarters[4 * bundle.index + quarter].pitch;
      int lefts = 0, sources = 0;  // a lane has each of 32 steps
      uint32_t busy[2] = {};
      ColumnGatherer gatherer{};
      bool gathering = false;
#pragma unroll 1
      for (int i = 0; i < bundle.count; ++i, position.advance(job.stages)) {
        if (i % 32 == 0) {
          const auto& step =
              job.bundles.steps[bundle.first + min(i + static_cast<int>(threadIdx.x % 32), bundle.count - 1)];
          lefts = step.left, sources = step.sources[quarter];
          busy[0] = __ballot_sync(~0u, step.halves & 1), busy[1] = __ballot_sync(~0u, step.halves & 2);
        }
        const int left = __shfl_sync(~0u, lefts, i % 32);
        if (kGathers && (idle || (left == kGathered && !gathering))) {
          gathering = left == kGathered;
          if (gathering) gatherer = ColumnGatherer(job.turned, bundle.group, bundle.first + i);
          produce_turns(position, idle || bundle.index < job.turned.slab_tickets,
                        gathering ? bundle.group : kNoSlab);
          idle = false;
        }
        const int source = __shfl_sync(~0u, sources, i % 32);
        header.ring.wait_until_empty(position);
        if (threadIdx.x == 0) {
          if (i % 32 == 0) header.busy[position.stage][0] = busy[0], header.busy[position.stage][1] = busy[1];
          open_stage(position, bundle.group, {left, kNoSlab});
        }
        if (gathering) gatherer.fetch(columns_in(position.stage));
        if ((quarter < 2 ? busy[0] : busy[1]) >> i % 32 & 1)
          fetch_values(stages + position.stage * kStageBytes, source, pitch);
        header.ring.arrive_after_copies(position);
      }
    });
    cute::cp_async_wait<0>();
  }

  /// Waits for the next step of the product, and turns whatever tiles come before it.
  __device__ int next_step(device::StageReader& reader, bool& gathered) const {
#pragma unroll 1
    for (;;) {
      const int stage = reader.acquire();
      if constexpr (!kGathers) return stage;
      const Label label = header.labels[stage];
      gathered = __all_sync(~0u, label.left == kGathered);
      if (__all_sync(~0u, label.slab_to_turn == kNoSlab)) return stage;
      job.turned.turn(columns_in(stage), label.slab_to_turn, label.left,
                      (threadIdx.x - kProducerThreads) / 32);
      header.ring.release_own(stage);
      job.turned.report_if_last(label.slab_to_turn, label.left);
    }
  }

  template <class T, device::Major kMajor>
  static __device__ void multiply(const device::StageReader& reader, int stage,
                                  float (&sums)[kSlabRows / 2]) {
    using Mma = device::Wgmma<T, T, float, kSlabRows, device::Major::K, kMajor, kSide * 2>;
    cutlass::arch::fence_view_async_shared();  // WGMMA reads by another proxy than cp.async wrote
    Mma::fence(sums);
    cute::warpgroup_arrive();
    Mma(reader).multiply(sums, 0, stage, stage, true);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    Mma::fence(sums);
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
        uint32_t busy = 0;
#pragma unroll 1
        for (int i = 0; i < bundle.count; ++i, busy >>= 1) {
          bool gathered = false;
          const int stage = next_step(reader, gathered);
          if (i % 32 == 0) busy = __shfl_sync(~0u, header.busy[stage][thread / 128], 0);
          if ((busy & 1) && !gathered) multiply<T, device::Major::K>(reader, stage, sums.values[0]);
          if constexpr (kGathers) {
            if ((busy & 1) && gathered) multiply<T, device::Major::MN>(reader, stage, sums.values[0]);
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

template <int kSide, bool kGathers>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_bundles(const __grid_constant__ BundleJob job) {
  using Body = BundleGemm<kSide, kGathers>;
  static_assert(sizeof(typename Body::Header) <= device::kStagesOffset);
  extern __shared__ __align__(1024) char shared[];
  const Body body{job, *reinterpret_cast<typename Body::Header*>(shared), shared + device::kStagesOffset};
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x < job.stages)
    body.header.ring.initialize(threadIdx.x, device::kConsumerWarps, kProducerThreads + 1);
  __syncthreads();
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kGathers ? 72 : 56>();
    body.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<kGathers ? 216 : 224>();
    body.consume(warpgroup - 1);
  }
}

}  // namespace opsmith::sparse
