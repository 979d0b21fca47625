// A ring of shared-memory stages between the copy engine and the warps that consume what it brings.
#pragma once

#include <cutlass/arch/barrier.h>

#include "opsmith/device/hopper_parameters.h"

namespace opsmith::device {

/// A place in the ring. The phase flips on each lap, which is how a barrier tells one use from the next.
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

/// The ring's barriers, in shared memory. In a cluster a stage is refilled by every block's producer, so it
/// is empty only once the consumers of every block have released it.
struct Pipeline {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];

  /// One thread calls this for each stage. The cluster must then synchronise. `consumer_arrivals` counts
  /// warps or threads, according to how stages are released.
  __device__ void initialize(int stage, int consumer_arrivals, int producer_arrivals = 1) {
    full[stage].init(producer_arrivals);
    empty[stage].init(consumer_arrivals);
    cutlass::arch::fence_barrier_init();
  }

  __device__ void producer_acquire(PipelineState state) { empty[state.stage].wait(state.phase ^ 1); }

  /// One thread states the bytes that will fill a stage, whoever copies them.
  __device__ void producer_expect_bytes(PipelineState state, uint32_t bytes) {
    full[state.stage].arrive_and_expect_tx(bytes);
  }
  /// On which the copies into a stage must complete.
  __device__ uint64_t* full_barrier(PipelineState state) {
    return reinterpret_cast<uint64_t*>(&full[state.stage]);
  }

  /// Counts this thread as having filled the stage once its cp.async copies so far have landed.
  __device__ void producer_commit_cp_async(PipelineState state) {
    cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier(state));
  }

  __device__ void consumer_wait(PipelineState state) { full[state.stage].wait(state.phase); }

  /// A whole warp calls this, for a stage that only WGMMA read. Its first lanes each tell one block.
  __device__ void consumer_release(int stage, int cluster_size) {
    const int lane = threadIdx.x % 32;
    empty[stage].arrive(lane, lane < cluster_size);
  }
  /// For a stage that threads read themselves. Racecheck takes an arrival to cover only that thread's reads,
  /// whatever barrier came before it, and a whole warp's arrivals are no slower than one.
  __device__ void consumer_release_thread(int stage, bool clustered = false) {
    if (!clustered) return empty[stage].arrive();
    for (int block = 0; block < 2; ++block) empty[stage].arrive(block, true);
  }
};

/// A consumer's view of the ring.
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
