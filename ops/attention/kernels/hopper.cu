// Attention's forward pass on Hopper, by FlashAttention-3's method. The producer finds the tiles of keys that
// the mask leaves, and passes each Step to the consumers with its K. Two warpgroups take 64 queries each, in
// ping-pong: one computes its softmax while the tensor cores run the other's next Q·K and previous P·V. An
// item's last P·V is issued with the next item's first Q·K, so that the tensor cores don't idle between
// items.
#include "../tiled/online_softmax.cuh"
#include "../tiled/wgmma.cuh"
#include "opsmith/cuda/launch.h"
#include "opsmith/device/turns.cuh"

namespace opsmith::attention {
namespace {

constexpr int kHeight = 128;
OPSMITH_HOST_DEVICE constexpr int width_for(int dim) { return dim == 256 ? 64 : 128; }

struct Job {
  device::TensorMap q, k, v;
  Tiled tiled;
  Partials partials;
  int* counter;
  int warpgroups;  ///< 1 if there are no more than 64 queries
};

template <class T, int kDim>
struct Forward {
  static constexpr int kWidth = width_for(kDim);
  static constexpr int kQueryStages = kDim == 256 ? 1 : kDim == 128 ? 2 : 3, kStages = kDim == 64 ? 4 : 2;
  static constexpr bool kOverlapsItems = kQueryStages > 1;
  static constexpr device::Roles kRoles{.elect_one = true, .work_in_pipeline = true};
  using Queries = Boxes<kHeight, kDim>;
  using Keys = Boxes<kWidth, kDim>;
  using Acc = OnlineSoftmax<T, kDim>;

  struct Shared {
    device::Pipeline q_pipeline, k_pipeline, v_pipeline;
    Assignment assignments[kQueryStages];
    Step steps[kStages];
    alignas(1024) char q[kQueryStages][Queries::kBytes];  ///< The output is staged here too.
    char k[kStages][Keys::kBytes], v[kStages][Keys::kBytes];
  };

  const Job& job;
  Shared& shared;

  __device__ int cluster_size() const { return 1; }
  __device__ TakenItems scheduler(int /*role*/) const { return {job.tiled, job.counter}; }
  __device__ void initialize() const {
    shared.q_pipeline.initialize(kQueryStages, 128 * job.warpgroups);
    shared.k_pipeline.initialize(kStages, 128 * job.warpgroups);
    shared.v_pipeline.initialize(kStages, 128 * job.warpgroups);
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 < 3)
      device::prefetch_tensor_map((&job.q)[threadIdx.x % 32]);
  }

  struct Loader {
    const Forward& kernel;
    int warp;
    const Job& job = kernel.job;
    const Attention& call = job.tiled.call;
    Shared& shared = kernel.shared;
    device::PipelineState q_state, k_state, v_state;
    /// The consumers need a step's V only after the next step's K, even if that is another item's.
    struct {
      int batch = -1, head, column;
    } owed;

    __device__ void load(const Item& item) {
      const int length = call.length(item.batch), head = item.head / call.group;
      Steps<kWidth, false> steps(job.tiled, item, call.band(length), item.block * kHeight, kHeight,
                                 shift_for(call, length, kWidth));
      Step step;
      bool has_next = steps.next(step);
      if (!has_next) load_owed_values();
      assign({item, length, has_next ? Assignment::kHasSteps : Assignment::kNoSteps});
#pragma unroll 1
      while (has_next) {
        Step own = step;
        has_next = steps.next(step);
        own.flags |= has_next ? 0 : Step::kLast;
        shared.k_pipeline.producer_acquire(k_state);
        shared.steps[k_state.stage] = own;
        shared.k_pipeline.producer_expect_bytes(k_state, Keys::kBytes);
        Keys{shared.k[k_state.stage]}.load(job.k, call.k, shared.k_pipeline.full_barrier(k_state), item.batch,
                                           head, own.column);
        k_state.advance(kStages);
        load_owed_values();
        owed = {item.batch, head, own.column};
      }
      if (!kOverlapsItems) load_owed_values();
    }
    __device__ void drain() {
      load_owed_values();
      assign({.state = Assignment::kNoneLeft});
    }

    __device__ void assign(const Assignment& next) {
      const bool loads = next.state == Assignment::kHasSteps;
      shared.q_pipeline.producer_acquire(q_state);
      shared.assignments[q_state.stage] = next;
      shared.q_pipeline.producer_expect_bytes(q_state, loads ? Queries::kBytes : 0);
      if (loads) {
        Queries{shared.q[q_state.stage]}.load(job.q, call.q, shared.q_pipeline.full_barrier(q_state),
                                              next.item.batch, next.item.head, next.item.block * kHeight);
      }
      q_state.advance(kQueryStages);
    }

    __device__ void load_owed_values() {
      if (owed.batch < 0) return;
      shared.v_pipeline.producer_acquire(v_state);
      shared.v_pipeline.producer_expect_bytes(v_state, Keys::kBytes);
      Keys{shared.v[v_state.stage]}.load(job.v, call.v, shared.v_pipeline.full_barrier(v_state), owed.batch,
                                         owed.head, owed.column);
      v_state.advance(kStages);
      owed.batch = -1;
    }
  };

  struct Epilogue {
    const Forward& kernel;
    int warp;
    int stage = 0;  ///< of Q

    __device__ void finish(const Acc& acc) const {
      Shared& shared = kernel.shared;
      const Item item = shared.assignments[stage].item;
      const StagedRows<T, kDim, Queries::kBoxBytes> staged{Queries{shared.q[stage]}.from(16 * warp).data};
      // The fence orders the staging before TMA's next load. Later, it would also wait for the global stores.
      acc.store(kernel.job.tiled, kernel.job.partials, item, item.block * kHeight + 16 * warp, staged,
                [] { cute::tma_store_fence(); });
      shared.q_pipeline.consumer_release_thread(stage);
    }
    __device__ void drain() const {}
  };

  class Mainloop {
   public:
    __device__ Mainloop(const Forward& kernel, int warp)
        : job_(kernel.job), shared_(kernel.shared), warp_(warp), turns_(warp, job_.warpgroups > 1) {}

    __device__ __forceinline__ bool run(Epilogue& epilogue, Acc& acc) {
      if (warp_ / 4 >= job_.warpgroups) return false;
      const int state = has_begun_ ? Assignment::kHasSteps : await_assignment();
      epilogue.stage = q_state_.stage;
      q_state_.advance(kQueryStages);
      if (state == Assignment::kHasSteps) attend(epilogue.stage, acc);
      return state != Assignment::kNoneLeft;
    }

   private:
    __device__ int await_assignment() const {
      shared_.q_pipeline.consumer_wait(q_state_);
      return uniform(shared_.assignments[q_state_.stage].state);
    }

    __device__ __forceinline__ void attend(int stage, Acc& acc) {
      float scores[kWidth / 2];
      if (has_begun_) {
        acc.rows = next_rows_;
      } else {
        issue_scores(stage, scores);
        await_scores(stage, scores, acc.rows, [] {});
        softmax(scores, acc.rows);
      }
      const auto multiply_both = [&](int q_stage, SoftmaxRows<T>& rows) {
        fence(acc.out), fence(probabilities_);
        issue_scores(q_stage, scores);
        issue_output(acc);
        await_scores(q_stage, scores, rows, [&] { release_values(acc); });
      };
#pragma unroll 1
      while (!is_last_) {
        multiply_both(stage, acc.rows);
        if (acc.rows.try_update(job_.tiled, scores, probabilities_)) continue;
        softmax(scores, acc.rows);
        acc.rescale();
      }
      has_begun_ = kOverlapsItems && await_assignment() == Assignment::kHasSteps;
      next_rows_ = {};
      if (has_begun_) {
        multiply_both(q_state_.stage, next_rows_);
        softmax(scores, next_rows_);
      } else {
        fence(acc.out), fence(probabilities_);
        issue_output(acc);
        cute::warpgroup_wait<0>();
        release_values(acc);
      }
    }

    __device__ __forceinline__ void issue_scores(int stage, float (&scores)[kWidth / 2]) const {
      // The widest head leaves no registers for descriptors that are computed ahead of the loop.
      const int row = warp_ / 4 * 64 + (kDim == 256 ? uniform(kept(0)) : 0);
      shared_.k_pipeline.consumer_wait(k_state_);
      turns_.await();
      multiply<T, Major::K, kDim>(Queries{shared_.q[stage]}.from(row), Keys{shared_.k[k_state_.stage]},
                                  scores);
    }

    __device__ __forceinline__ void issue_output(Acc& acc) const {
      shared_.v_pipeline.consumer_wait(v_state_);
      accumulate<T>(probabilities_, Keys{shared_.v[v_state_.stage]}, acc.out);
    }

    /// Waits for all products, and masks the scores.
    template <class Release>
    __device__ __forceinline__ void await_scores(int stage, float (&scores)[kWidth / 2], SoftmaxRows<T>& rows,
                                                 const Release& release_others) {
      turns_.pass();
      const Assignment& own = shared_.assignments[stage];
      Step step = shared_.steps[k_state_.stage];
      step.flags = uniform(step.flags);
      is_last_ = step.flags & Step::kLast;
      const int row = own.item.block * kHeight + 16 * warp_ + threadIdx.x % 32 / 4;
      const StepMask<kWidth, false> mask(job_.tiled, step, own.length, row);
      cute::warpgroup_wait<0>();
      fence(scores);
      shared_.k_pipeline.consumer_release_thread(k_state_.stage);
      k_state_.advance(kStages);
      release_others();
      rows.apply_mask(mask, scores);
    }

    __device__ __forceinline__ void softmax(float (&scores)[kWidth / 2], SoftmaxRows<T>& rows) {
      rows.update(job_.tiled, scores);
      to_operand<T>(scores, probabilities_);
    }

    __device__ __forceinline__ void release_values(Acc& acc) {
      fence(acc.out), fence(probabilities_);
      shared_.v_pipeline.consumer_release_thread(v_state_.stage);
      v_state_.advance(kStages);
    }

    const Job& job_;
    Shared& shared_;
    int warp_;
    device::TensorCoreTurns turns_;
    device::PipelineState q_state_, k_state_, v_state_;
    uint32_t probabilities_[kWidth / 16][4];  ///< of the latest step
    bool is_last_ = false;                    ///< whether that step ends its item
    bool has_begun_ = false;                  ///< whether the next item's first step has been taken
    SoftmaxRows<T> next_rows_;                ///< after that step
  };
};

template <class T, int kDim>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_attention(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  using Kernel = Forward<T, kDim>;
  device::run_warp_specialized(Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared)});
}

/// This is a kernel because PDL can overlap it with its neighbours, which it can't do for a memset.
__global__ void clear_counter(int* counter) {
  device::pdl_wait();
  *counter = 0;
}

Tiling tiling_for(const Attention& call, int splits) {
  return {.height = kHeight, .width = width_for(padded_dim(call)), .splits = splits, .shifts_keys = true};
}

class HopperAttention : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require_hopper(problem);
    require_tiled(problem, offers.context());
    const Attention call = Attention(problem).with_packed_heads();
    require(call.queries == 1 || call.q.row_stride >= call.head_dim, "the heads of q overlap");
    const int processors = problem.gpu().multiprocessors;
    const double step_seconds = (padded_dim(call) == 64 ? 1.05e-6 : 1.65e-6) * (call.queries <= 64 ? 0.7 : 1);
    for (const int splits :
         Splits::choices(call, {offers.context(), call, tiling_for(call, 1)}, processors)) {
      const double seconds =
          Work(offers.context(), call, tiling_for(call, splits)).seconds(processors, step_seconds, 0.8);
      offers.add({{"splits", splits}},
                 3e-6 + with_traffic(problem, seconds) + Splits::merge_seconds(call, splits));
    }
  }

  HopperAttention(const Problem& problem, Planner& planner)
      : HopperAttention(Attention(problem).with_packed_heads(), static_cast<int>(planner.config()["splits"]),
                        planner) {}

  void prepare(const Context& context, const Call& call) const override {
    pass_.prepare(context, Attention(call));
  }

  void run(const Context& context, const Call& given) const override {
    const Attention call = Attention(given).with_packed_heads();
    const int width = width_for(padded_dim(call));
    int* counter = pass_.items() > grid_.blocks ? context.scratch<int>(counter_) : nullptr;
    if (counter) device::launch(context, {1, 1}, clear_counter, counter);
    const Job job{map_of(call, call.q, call.heads, call.queries, call.head_dim, kHeight),
                  map_of(call, call.k, call.heads / call.group, call.keys, call.head_dim, width),
                  map_of(call, call.v, call.heads / call.group, call.keys, call.value_dim, width),
                  pass_.begin(context, call),
                  splits_.partials(context),
                  counter,
                  call.queries > 64 ? 2 : 1};
    device::launch(context, grid_, kernel_, job);
    splits_.merge(context, job.tiled);
  }

 private:
  HopperAttention(const Attention& call, int splits, Planner& planner)
      : splits_(call, splits, planner), pass_(call, tiling_for(call, splits), planner) {
    grid_ = {std::min(pass_.items(), planner.context().gpu().multiprocessors), device::kHopperThreads};
    if (pass_.items() > grid_.blocks) counter_ = planner.reserve(sizeof(int));
    visit_tiled(call, [&]<class T, int kDim>() {
      kernel_ = hopper_attention<T, kDim>;
      grid_.shared_bytes = sizeof(typename Forward<T, kDim>::Shared);
    });
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  Splits splits_;
  TiledPass pass_;
  Scratch counter_;
  device::Grid grid_{};
  void (*kernel_)(Job) = nullptr;
};

const KernelOf<HopperAttention> kernel(
    {.name = "cute.hopper", .operators = kForward, .version = 2, .saves = true});

}  // namespace
}  // namespace opsmith::attention
