// Attention's backward pass on Hopper, by FlashAttention-3's method. A CTA holds 128 keys, with their dK and
// dV in registers, and streams the queries past them. Each step adds its part of dQ to a float32 buffer, in
// no fixed order. The scores are transposed, so that their gradients are WGMMA's register operand.
#include <cute/arch/copy_sm90.hpp>

#include "../tiled/score_gradients.cuh"
#include "../tiled/wgmma.cuh"
#include "opsmith/cuda/launch.h"
#include "opsmith/h100.h"
#include "opsmith/sparse/tiles.h"

namespace opsmith::attention {
namespace {

constexpr int kHeight = 128;
constexpr int kWidth = QueryTerms::kQueries;
/// A warp's part of a step's dQ. The buffer holds these in the accumulators' own order.
constexpr int kPartFloats = 16 * 64;

struct Job {
  device::TensorMap q, k, v, grad_out;
  Tiled tiled;
  Gradients grad;
  const QueryTerms* terms;
  float* sums;  ///< of dQ
  int* counter;
};

template <class T, int kDim>
struct Backward {
  /// Each warpgroup computes 64 columns of dQ. If there are no more, they take it in turns.
  static constexpr bool kTakesTurns = kDim == 64;
  static constexpr int kStages = kDim == 64 ? 4 : 2;
  static constexpr device::Roles kRoles{.elect_one = true, .work_in_pipeline = true};
  using Keys = Boxes<kHeight, kDim>;
  using Queries = Boxes<kWidth, kDim>;
  using Scores = Boxes<kHeight, kWidth>;
  struct Acc {
    float k[kDim / 2], v[kDim / 2];
  };

  struct Shared {
    device::Pipeline key_pipeline, query_pipeline;
    Assignment assignment;
    Step steps[kStages];
    alignas(1024) char k[Keys::kBytes];
    char v[Keys::kBytes], q[kStages][Queries::kBytes], grad_out[kStages][Queries::kBytes];
    char grad_scores[2][Scores::kBytes];
    float parts[device::kConsumerWarps][kPartFloats];  ///< dK and dV are staged here too.
    QueryTerms terms[kStages];
  };

  const Job& job;
  Shared& shared;

  __device__ int cluster_size() const { return 1; }
  __device__ TakenItems scheduler(int /*role*/) const { return {job.tiled, job.counter}; }
  __device__ void initialize() const {
    shared.key_pipeline.initialize(1, device::kConsumerThreads);
    shared.query_pipeline.initialize(kStages, device::kConsumerThreads);
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 < 4)
      device::prefetch_tensor_map((&job.q)[threadIdx.x % 32]);
  }
  __device__ int top_of(const Item& item, int length) const {
    return item.block * kHeight + shift_for(job.tiled.call, length, kHeight);
  }

  struct Loader {
    const Backward& kernel;
    int warp;
    const Job& job = kernel.job;
    const Attention& call = job.tiled.call;
    Shared& shared = kernel.shared;
    device::PipelineState key_state, state;

    __device__ void load(const Item& item) {
      const int length = call.length(item.batch), top = kernel.top_of(item, length);
      Steps<kWidth, true> steps(job.tiled, item, call.band(length).transposed(), top, kHeight);
      Step step;
      bool has_next = steps.next(step);
      if (!has_next) return assign({item, length, Assignment::kNoSteps});
      // K and V have one buffer, which is busy until the previous item ends, so the first Q is loaded before
      // them.
      Keys::prefetch(job.k, call.k, item.batch, item.head, top);
      Keys::prefetch(job.v, call.v, item.batch, item.head, top);
#pragma unroll 1
      for (bool is_first = true; has_next; is_first = false) {
        Step own = step;
        has_next = steps.next(step);
        own.flags |= has_next ? 0 : Step::kLast;
        load_queries(item.batch, own);
        if (is_first) assign({item, length, Assignment::kHasSteps});
      }
    }
    __device__ void drain() { assign({.state = Assignment::kNoneLeft}); }

    __device__ void assign(const Assignment& next) {
      const bool loads = next.state == Assignment::kHasSteps;
      shared.key_pipeline.producer_acquire(key_state);
      shared.assignment = next;
      shared.key_pipeline.producer_expect_bytes(key_state, loads ? 2 * Keys::kBytes : 0);
      if (loads) {
        uint64_t* barrier = shared.key_pipeline.full_barrier(key_state);
        const int top = kernel.top_of(next.item, next.length);
        Keys{shared.k}.load(job.k, call.k, barrier, next.item.batch, next.item.head, top);
        Keys{shared.v}.load(job.v, call.v, barrier, next.item.batch, next.item.head, top);
      }
      key_state.advance(1);
    }

    __device__ void load_queries(int batch, const Step& step) {
      uint64_t* barrier = shared.query_pipeline.full_barrier(state);
      shared.query_pipeline.producer_acquire(state);
      shared.steps[state.stage] = step;
      shared.query_pipeline.producer_expect_bytes(state, 2 * Queries::kBytes + sizeof(QueryTerms));
      Queries{shared.q[state.stage]}.load(job.q, call.q, barrier, batch, step.head, step.column);
      Queries{shared.grad_out[state.stage]}.load(job.grad_out, job.grad.out, barrier, batch, step.head,
                                                 step.column);
      cute::SM90_BULK_COPY_G2S::copy(
          job.terms + QueryPass::index_of(call, batch, step.head, step.column) / QueryTerms::kQueries,
          barrier, &shared.terms[state.stage], sizeof(QueryTerms));
      state.advance(kStages);
    }
  };

  /// Waits until TMA has read the warp's last part of dQ.
  static __device__ void await_part() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  struct Epilogue {
    const Backward& kernel;
    int warp;

    __device__ void finish(const Acc& acc) const {
      const Tiled& tiled = kernel.job.tiled;
      const Assignment own = kernel.shared.assignment;
      kernel.shared.key_pipeline.consumer_release_thread(0);
      const StagedRows<T, kDim> staged{reinterpret_cast<char*>(kernel.shared.parts[warp])};
      const int top = kernel.top_of(own.item, own.length) + 16 * warp;
      const int row = top + threadIdx.x % 32 / 4;
      const auto store = [&](const float (&sums)[kDim / 2], float factor, const Heads& to, int64_t columns) {
        staged.put(sums, {factor, factor}, {row < own.length, row + 8 < own.length});
        staged.store(to.row<T>(own.item.batch, own.item.head, 0), to.row_stride, top, tiled.call.keys,
                     columns);
      };
      await_part();
      store(acc.k, tiled.scale, kernel.job.grad.k, tiled.call.head_dim);
      store(acc.v, 1, kernel.job.grad.v, tiled.call.value_dim);
    }
    __device__ void drain() const { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
  };

  class Mainloop {
   public:
    __device__ Mainloop(const Backward& kernel, int warp) : kernel_(kernel), warp_(warp) {}

    __device__ __forceinline__ bool run(Epilogue& /*epilogue*/, Acc& acc) {
      shared_.key_pipeline.consumer_wait(key_state_);
      key_state_.advance(1);
      const int state = uniform(shared_.assignment.state);
      if (state == Assignment::kHasSteps) {
        fence(acc.k), fence(acc.v);
#pragma unroll 1
        while (take_step(acc)) state_.advance(kStages);
        state_.advance(kStages);
      }
      return state != Assignment::kNoneLeft;
    }

   private:
    /// Processes one tile of queries, and returns whether the item has another.
    __device__ __forceinline__ bool take_step(Acc& acc) {
      const Assignment& own = shared_.assignment;
      const Queries queries{shared_.q[state_.stage]}, grad_out{shared_.grad_out[state_.stage]};
      const int half = warp_ / 4;
      float scores[kWidth / 2], gradients[kWidth / 2];
      shared_.query_pipeline.consumer_wait(state_);
      multiply<T, Major::K, kDim>(Keys{shared_.k}.from(64 * half), queries, scores);
      multiply<T, Major::K, kDim>(Keys{shared_.v}.from(64 * half), grad_out, gradients);

      Step step = shared_.steps[state_.stage];
      step.flags = uniform(step.flags);
      const int row = kernel_.top_of(own.item, own.length) + 16 * warp_ + threadIdx.x % 32 / 4;
      const StepMask<kWidth, true> mask(tiled_, step, own.length, row);
      const ScoreGradients<true> terms{shared_.terms[state_.stage], 0};
      cute::warpgroup_wait<1>();
      fence(scores);
      mask.add_biases(scores);
      terms.to_weights(scores, tiled_.exponent_scale);
      mask.hide(scores, 0);
      fence(scores);

      uint32_t weights[kWidth / 16][4], grad_scores[kWidth / 16][4];
      cute::warpgroup_wait<0>();
      fence(gradients);
      terms.to_gradients(scores, gradients);
      to_operand<T>(scores, weights);
      to_operand<T>(gradients, grad_scores);
      fence(weights), fence(grad_scores);
      accumulate<T>(weights, grad_out, acc.v);

      // The other warpgroup may still be reading the last step's buffer.
      const int parity = state_.stage % 2;
      const Scores both{shared_.grad_scores[parity]};
      share(grad_scores, both);
      float part[32];
      const int64_t first_query = QueryPass::index_of(tiled_.call, own.item.batch, step.head, step.column);
      if constexpr (kTakesTurns) {
        accumulate<T>(grad_scores, queries, acc.k);
        if (half == parity) {
          cutlass::arch::NamedBarrier::sync(device::kConsumerThreads, parity);
          multiply<T, Major::MN, kHeight>(both, Keys{shared_.k}, part);
          add_part<0>(part, first_query);
        } else {
          cutlass::arch::NamedBarrier::arrive(device::kConsumerThreads, parity);
        }
      } else {
        cutlass::arch::NamedBarrier::sync(device::kConsumerThreads, 0);
        multiply<T, Major::MN, kHeight>(both, Keys{shared_.k}.from(0, half), part);
        accumulate<T>(grad_scores, queries, acc.k);
        add_part<1>(part, first_query);
      }
      cute::warpgroup_wait<0>();
      fence(acc.k), fence(acc.v), fence(weights), fence(grad_scores);
      shared_.query_pipeline.consumer_release_thread(state_.stage);
      return !(step.flags & Step::kLast);
    }

    __device__ void share(const uint32_t (&from)[kWidth / 16][4], Scores to) const {
      const StagedRows<T, kWidth, Scores::kBoxBytes> rows{to.from(16 * warp_).data};
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) {
        uint4& chunk = rows.chunk(threadIdx.x % 16, 2 * i + threadIdx.x % 32 / 16);
        cute::SM90_U32x4_STSM_N::copy(from[i][0], from[i][1], from[i][2], from[i][3],
                                      reinterpret_cast<cute::uint128_t&>(chunk));
      }
      cute::tma_store_fence();
    }

    /// Adds the warp's part of dQ to global memory. `kPending` later groups of WGMMAs may stay in flight.
    template <int kPending>
    __device__ void add_part(float (&part)[32], int64_t first_query) const {
      await_part();
      cute::warpgroup_wait<kPending>();
      fence(part);
      float* staged = shared_.parts[warp_];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        reinterpret_cast<float4*>(staged)[32 * i + threadIdx.x % 32] = {part[4 * i], part[4 * i + 1],
                                                                        part[4 * i + 2], part[4 * i + 3]};
      cute::tma_store_fence();
      __syncwarp();
      if (threadIdx.x % 32 == 0) {
        float* to = kernel_.job.sums + first_query * kDim + warp_ % (kDim / 16) * kPartFloats;
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                     "r"(cute::cast_smem_ptr_to_uint(staged)), "n"(4 * kPartFloats)
                     : "memory");
        cute::tma_store_arrive();
      }
    }

    const Backward& kernel_;
    int warp_;
    Shared& shared_ = kernel_.shared;
    const Tiled& tiled_ = kernel_.job.tiled;
    device::PipelineState key_state_, state_;
  };
};

template <class T, int kDim>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_attention_backward(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  using Kernel = Backward<T, kDim>;
  device::run_warp_specialized(Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared)});
}

/// A block scales and rounds one step's dQ. A thread takes what a quad held of 8 columns in two rows.
template <class T, int kDim>
__global__ __launch_bounds__(4 * kDim) void round_queries(const __grid_constant__ Job job) {
  const Attention& call = job.tiled.call;
  const int steps = QueryPass::padded(call) / kWidth, heads = static_cast<int>(call.heads);
  const uint32_t block = gridDim.x - 1 - blockIdx.x;  // The last heads' sums are still in L2.
  const int part = threadIdx.x / 64, quad = threadIdx.x % 64 / 8, group = threadIdx.x % 8;
  const int top = block % steps * kWidth + part % 4 * 16 + quad;
  const int column = part / 4 * 64 + 8 * group;
  const auto* from =
      reinterpret_cast<const float4*>(job.sums + (int64_t{block} * (kDim / 16) + part) * kPartFloats);
  device::pdl_wait();
  uint32_t rows[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 sums = from[32 * group + 4 * quad + i];
    rows[0][i] = device::pack<T>(sums.x * job.tiled.scale, sums.y * job.tiled.scale);
    rows[1][i] = device::pack<T>(sums.z * job.tiled.scale, sums.w * job.tiled.scale);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (top + 8 * half >= call.queries || column >= call.head_dim) continue;
    T* to = job.grad.q.row<T>(block / steps / heads, block / steps % heads, top + 8 * half) + column;
    *reinterpret_cast<uint4*>(to) = {rows[half][0], rows[half][1], rows[half][2], rows[half][3]};
  }
}

constexpr Tiling kTiling{.height = kHeight, .width = kWidth, .by_key = true, .shifts_keys = true};

int64_t sums_of(const Attention& call) {
  return call.batches * call.heads * QueryPass::padded(call) * padded_dim(call);
}

class HopperBackward : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require_hopper(problem);
    require_tiled(problem, offers.context());
    const Attention call(problem);
    require(padded_dim(call) <= 128, "dK and dV fit in its registers only up to 128 features");
    require(!problem.deterministic(), "it adds up dQ in no fixed order");
    sparse::require_modest(problem, "the sums of dQ", 4.0 * static_cast<double>(sums_of(call)));
    const double seconds = Work(offers.context(), call, kTiling)
                               .seconds(problem.gpu().multiprocessors, 17e-9 * padded_dim(call), 1.5);
    offers.add({}, 6e-6 + with_traffic(problem, seconds) +
                       14.0 * static_cast<double>(sums_of(call)) / h100::kBytesPerSecond);
  }

  HopperBackward(const Problem& problem, Planner& planner) : HopperBackward(Attention(problem), planner) {}

  void prepare(const Context& context, const Call& call) const override {
    pass_.prepare(context, Attention(call));
  }

  void run(const Context& context, const Call& given) const override {
    const Attention call(given);
    const Gradients grad(given);
    auto* sums = context.scratch<float>(sums_);
    int* counter = context.scratch<int>(counter_);
    const Job job{map_of(call, call.q, call.heads, call.queries, call.head_dim, kWidth),
                  map_of(call, call.k, call.heads / call.group, call.keys, call.head_dim, kHeight),
                  map_of(call, call.v, call.heads / call.group, call.keys, call.value_dim, kHeight),
                  map_of(call, grad.out, call.heads, call.queries, call.value_dim, kWidth),
                  pass_.begin(context, call),
                  grad,
                  queries_.run(context, call, grad, sums, counter),
                  sums,
                  counter};
    device::launch(context, grid_, kernel_, job);
    device::launch(context, {sums_of(call) / (kWidth * padded_dim(call)), 4 * padded_dim(call)}, round_, job);
  }

 private:
  HopperBackward(const Attention& call, Planner& planner)
      : queries_(call, planner),
        pass_(call, kTiling, planner),
        sums_(planner.reserve(4 * sums_of(call))),
        counter_(planner.reserve(sizeof(int))) {
    grid_ = {std::min(pass_.items(), planner.context().gpu().multiprocessors), device::kHopperThreads};
    visit_tiled(call, [&]<class T, int kDim>() {
      if constexpr (kDim <= 128) {
        kernel_ = hopper_attention_backward<T, kDim>, round_ = round_queries<T, kDim>;
        grid_.shared_bytes = sizeof(typename Backward<T, kDim>::Shared);
      }
    });
    planner.nondeterministic();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  QueryPass queries_;
  TiledPass pass_;
  Scratch sums_, counter_;
  device::Grid grid_{};
  void (*kernel_)(Job) = nullptr;
  void (*round_)(Job) = nullptr;
};

const KernelOf<HopperBackward> kernel({.name = "cute.hopper", .operators = kBackward});

}  // namespace
}  // namespace opsmith::attention
