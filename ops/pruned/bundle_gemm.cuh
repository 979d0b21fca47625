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
  static constexpr int kNoColumns = kGathered - 1;  // in the one step of a bundle that has none

  /// What the consumers are to do with a stage. They look nothing up, since each look-up would stall them.
  struct Label {
    /// Bits 0 and 1 of `work` say which halves of the bundle multiply.
    enum Work : int { kFirst = 4, kLast = 8, kGatheredColumns = 16, kTurn = 32, kStop = 64 };

    int work;
    int slab;
    int left;
  };

  using Tops = device::Vector<int, 4>;

  struct Header {
    device::Pipeline<device::kMaxStages> ring;
    Label labels[device::kMaxStages];
    Tops tops[device::kMaxStages];  ///< with a piece's first step, each quarter's first unit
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
  __device__ void open_stage(device::RingPosition position, Label label) const {
    header.labels[position.stage] = label;
    header.ring.expect(position, label.left < 0 ? 0 : kStageBytes - Values::kBytes);
    if (label.left >= 0)
      cute::SM90_TMA_LOAD_4D::copy(&job.x, header.ring.arrival_barrier(position), kNoHint,
                                   columns_in(position.stage), label.left, label.slab * kSlabRows, 0, 0);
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
        if (threadIdx.x == 0) open_stage(position, {Label::kTurn, slab, left});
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
      const BundlesView::Quarter* quarters = job.bundles.quarters + 4 * bundle.index;
      const Tops tops{quarters[0].top, quarters[1].top, quarters[2].top, quarters[3].top};
      const int pitch = quarters[quarter].pitch;
      int lefts = kNoColumns, halves = 0, sources = 0;  // a lane has each of 32 steps
      ColumnGatherer gatherer{};
      bool gathering = false;
#pragma unroll 1
      for (int i = 0; i < max(bundle.count, 1); ++i, position.advance(job.stages)) {
        if (const int own = i + threadIdx.x % 32; i % 32 == 0 && own < bundle.count) {
          const BundlesView::Step& step = job.bundles.steps[bundle.first + own];
          lefts = step.left, halves = step.halves, sources = step.sources[quarter];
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
        const int work = __shfl_sync(~0u, halves, i % 32) | (i == 0) * Label::kFirst |
                         (i + 1 >= bundle.count) * Label::kLast | gathering * Label::kGatheredColumns;
        header.ring.wait_until_empty(position);
        if (threadIdx.x == 0) {
          if (i == 0) header.tops[position.stage] = tops;
          open_stage(position, {work, bundle.group, left});
        }
        if (gathering) gatherer.fetch(columns_in(position.stage));
        if (work >> quarter / 2 & 1) fetch_values(stages + position.stage * kStageBytes, source, pitch);
        header.ring.arrive_after_copies(position);
      }
    });
    header.ring.wait_until_empty(position);
    if (threadIdx.x == 0) open_stage(position, {Label::kStop, kNoSlab, kNoColumns});
    header.ring.arrive_after_copies(position);
    cute::cp_async_wait<0>();
  }

  __device__ void turn(int stage) const {
    const Label label = header.labels[stage];
    job.turned.turn(columns_in(stage), label.slab, label.left, (threadIdx.x - kProducerThreads) / 32);
    header.ring.release_by_thread(stage);
    job.turned.report_if_last(label.slab, label.left);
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
#pragma unroll 1
    for (;;) {
      Sums sums{};
      const auto multiply_as = [&]<class T>(T) {
#pragma unroll 1
        for (int work = 0; !(work & Label::kLast);) {
          const int stage = reader.acquire();
          work = __shfl_sync(~0u, header.labels[stage].work, 0);
          if (work & Label::kStop) return false;
          if (kGathers && (work & Label::kTurn)) {
            turn(stage);
            continue;
          }
          if (work & Label::kFirst)
            epilogue.begin(header.tops[stage].values[thread / (2 * kSide) * kSide / kQuarterUnits],
                           header.labels[stage].slab * kSlabRows);
          const int own = work & (1 << half | Label::kGatheredColumns);
          if (own == 1 << half) multiply<T, device::Major::K>(reader, stage, sums.values[0]);
          if constexpr (kGathers) {
            if (own > Label::kGatheredColumns) multiply<T, device::Major::MN>(reader, stage, sums.values[0]);
          }
          header.ring.release_by_thread(stage);
        }
        return true;
      };
      const bool is_bfloat16 = job.out.call.a.dtype == DType::bfloat16;
      if (!(is_bfloat16 ? multiply_as(cute::bfloat16_t{}) : multiply_as(cute::half_t{}))) break;
      epilogue.finish(sums);
    }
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
    body.header.ring.initialize(threadIdx.x, device::kConsumerThreads, kProducerThreads + 1);
  __syncthreads();
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    body.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    body.consume(warpgroup - 1);
  }
}

}  // namespace opsmith::sparse
