// Attention's forward pass on Hopper, by FlashAttention-3's method. The producer follows the mask, and passes
// each step on beside its keys. Two warpgroups take 64 queries each. A warpgroup computes a step's softmax
// while the tensor cores run its previous P·V, and the two take turns to issue their products.
#include "../tiled/online_softmax.cuh"
#include "../tiled/wgmma.cuh"
#include "opsmith/cuda/launch.h"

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
  static constexpr int kQueryStages = kDim == 256 ? 1 : 2, kStages = kDim == 64 ? 4 : 2;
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

    __device__ void load(const Item& item) {
      const int length = call.length(item.batch), head = item.head / call.group;
      Steps<kWidth, false> steps(job.tiled, item, call.band(length), item.block * kHeight, kHeight,
                                 shift_for(call, length, kWidth));
      Step step;
      bool has_next = steps.next(step);
      assign({item, length, has_next ? Assignment::kHasSteps : Assignment::kNoSteps});
      // The consumers need a step's V only after the next step's K.
      int previous = INT_MIN;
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
        if (previous != INT_MIN) load_values(item.batch, head, previous);
        previous = own.column;
      }
      if (previous != INT_MIN) load_values(item.batch, head, previous);
    }
    __device__ void drain() { assign({.state = Assignment::kNoneLeft}); }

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

    __device__ void load_values(int batch, int head, int first) {
      shared.v_pipeline.producer_acquire(v_state);
      shared.v_pipeline.producer_expect_bytes(v_state, Keys::kBytes);
      Keys{shared.v[v_state.stage]}.load(job.v, call.v, shared.v_pipeline.full_barrier(v_state), batch, head,
                                         first);
      v_state.advance(kStages);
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
      acc.store(kernel.job.tiled, kernel.job.partials, item, item.block * kHeight + 16 * warp, staged);
      cute::tma_store_fence();
      shared.q_pipeline.consumer_release_thread(stage);
    }
    __device__ void drain() const {}
  };

  class Mainloop {
   public:
    __device__ Mainloop(const Forward& kernel, int warp)
        : job_(kernel.job), shared_(kernel.shared), warp_(warp) {
      if (warp / 4 == 1) pass_turn();
    }

    __device__ __forceinline__ bool run(Epilogue& epilogue, Acc& acc) {
      if (warp_ / 4 >= job_.warpgroups) return false;
      shared_.q_pipeline.consumer_wait(q_state_);
      epilogue.stage = q_state_.stage;
      q_state_.advance(kQueryStages);
      const Assignment& own = shared_.assignments[epilogue.stage];
      const int state = uniform(own.state);
      if (state == Assignment::kHasSteps)
        attend(own, Queries{shared_.q[epilogue.stage]}.from(warp_ / 4 * 64), acc);
      return state != Assignment::kNoneLeft;
    }

   private:
    __device__ void await_turn() const {
      if (job_.warpgroups > 1) cutlass::arch::NamedBarrier::sync(256, warp_ / 4);
    }
    __device__ void pass_turn() const {
      if (job_.warpgroups > 1) cutlass::arch::NamedBarrier::arrive(256, 1 - warp_ / 4);
    }

    __device__ __forceinline__ void attend(const Assignment& own, Queries queries, Acc& acc) {
      float scores[kWidth / 2];
      uint32_t probabilities[kWidth / 16][4];
      Step step;
      // The widest head leaves no registers for descriptors that are computed ahead of the loop.
      const auto queries_now = [&] { return kDim == 256 ? queries.from(uniform(kept(0))) : queries; };
      const auto issue_scores = [&] {
        shared_.k_pipeline.consumer_wait(k_state_);
        await_turn();
        multiply<T, Major::K, kDim>(queries_now(), Keys{shared_.k[k_state_.stage]}, scores);
      };
      const auto issue_output = [&] {
        shared_.v_pipeline.consumer_wait(v_state_);
        accumulate<T>(probabilities, Keys{shared_.v[v_state_.stage]}, acc.out);
      };
      const auto softmax = [&]<int kPending>() {
        pass_turn();
        step = shared_.steps[k_state_.stage];
        step.flags = uniform(step.flags);
        const int row = own.item.block * kHeight + 16 * warp_ + threadIdx.x % 32 / 4;
        const StepMask<kWidth, false> mask(job_.tiled, step, own.length, row);
        cute::warpgroup_wait<kPending>();
        fence(scores);
        shared_.k_pipeline.consumer_release_thread(k_state_.stage);
        k_state_.advance(kStages);
        acc.update(job_.tiled, mask, scores);
        fence(scores);
      };
      const auto await_output = [&] {
        cute::warpgroup_wait<0>();
        fence(acc.out), fence(probabilities);
        shared_.v_pipeline.consumer_release_thread(v_state_.stage);
        v_state_.advance(kStages);
      };

      issue_scores();
      softmax.template operator()<0>();
      to_operand<T>(scores, probabilities);
      fence(acc.out), fence(probabilities);
#pragma unroll 1
      while (!(step.flags & Step::kLast)) {
        issue_scores();
        issue_output();
        softmax.template operator()<1>();
        // Without this branch, ptxas would move the wait above the softmax.
        if (acc.needs_rescale()) {
          cute::warpgroup_wait<0>();
          fence(acc.out);
          acc.rescale();
        }
        await_output();
        to_operand<T>(scores, probabilities);
        fence(probabilities);
      }
      issue_output();
      await_output();
    }

    const Job& job_;
    Shared& shared_;
    int warp_;
    device::PipelineState q_state_, k_state_, v_state_;
  };
};

template <class T, int kDim>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_attention(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  using Kernel = Forward<T, kDim>;
  device::run_warp_specialized(Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared)});
}

/// Unlike a memset, it overlaps the launches around it.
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
