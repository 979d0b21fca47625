// A circular pipeline of shared-memory stages between a producer and its consumers, guarded by mbarriers.
#pragma once

#include <cutlass/arch/barrier.h>

#include "opsmith/device/hopper_parameters.h"

namespace opsmith::device {

/// A position in the pipeline. The phase flips at each wrap, so a barrier can tell one use from the next.
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
  __device__ void skip(int steps, int stages) {
    const int wraps = (stage + steps) / stages;
    stage += steps - wraps * stages;
    phase ^= wraps & 1;
  }
};

/// The pipeline's barriers, in shared memory. With multicast every CTA's producer fills a stage, so the stage
/// is empty only when the consumers of every CTA have released it.
struct Pipeline {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];

  /// Every thread calls this, and the cluster must then synchronise. `consumer_arrivals` counts warps for
  /// `consumer_release`, or threads for `consumer_release_thread`.
  __device__ void initialize(int stages, int consumer_arrivals, int producer_arrivals = 1) {
    if (threadIdx.x >= stages) return;
    full[threadIdx.x].init(producer_arrivals);
    empty[threadIdx.x].init(consumer_arrivals);
    cutlass::arch::fence_barrier_init();
  }

  __device__ void producer_acquire(PipelineState state) { empty[state.stage].wait(state.phase ^ 1); }

  /// One thread announces how many bytes will fill the stage, whichever CTA loads them.
  __device__ void producer_expect_bytes(PipelineState state, uint32_t bytes) {
    full[state.stage].arrive_and_expect_tx(bytes);
  }
  /// The barrier that TMA loads into the stage must signal.
  __device__ uint64_t* full_barrier(PipelineState state) {
    return reinterpret_cast<uint64_t*>(&full[state.stage]);
  }

  /// Arrives for this thread once its cp.async copies so far have landed.
  __device__ void producer_commit_cp_async(PipelineState state) {
    cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier(state));
  }

  /// Waits until every stage is released. In a cluster, a CTA mustn't exit while others may signal its
  /// barriers.
  __device__ void producer_tail(PipelineState state, int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, state.advance(stages)) producer_acquire(state);
  }

  __device__ void consumer_wait(PipelineState state) { full[state.stage].wait(state.phase); }

  /// Releases a stage that only WGMMA read. A whole warp calls it, and lane i signals CTA i.
  __device__ void consumer_release(int stage, int cluster_size) {
    const int lane = threadIdx.x % 32;
    empty[stage].arrive(lane, lane < cluster_size);
  }
  /// Releases a stage that threads read themselves. Racecheck takes an arrival to cover only that thread's
  /// reads, and 32 arrivals from a warp are no slower than one.
  __device__ void consumer_release_thread(int stage, bool clustered = false) {
    if (!clustered) return empty[stage].arrive();
    for (int block = 0; block < 2; ++block) empty[stage].arrive(block, true);
  }
};

/// A consumer warpgroup's position in the pipeline, and the operands that it reads there.
struct PipelineConsumer {
  Pipeline& pipeline;
  const char* a;  ///< this warpgroup's rows in the first stage
  const char* b;
  int stage_bytes;
  int stages;
  int cluster_size;
  int k_tiles;
  PipelineState state;

  /// Waits for the next stage and returns its number.
  __device__ int wait() {
    const int stage = state.stage;
    pipeline.consumer_wait(state);
    state.advance(stages);
    return stage;
  }
  __device__ void release(int stage) { pipeline.consumer_release(stage, cluster_size); }
};

}  // namespace opsmith::device
