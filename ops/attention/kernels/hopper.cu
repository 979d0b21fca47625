// Block-sparse FlashAttention on Hopper. One producer warp loads each row block's Q by TMA, and then each
// tile's K, V and mask. Two consumer warpgroups take 64 queries each.
#include "../online_softmax.cuh"
#include "../tiled.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/tensor_map.h"
#include "opsmith/device/warp_specialized.cuh"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::Major;
using device::Pipeline;

constexpr Tiling kTiling{128, kBlockN};
constexpr int kMaskBytes = kTiling.height * sizeof(uint64_t);

constexpr int kBoxBytes = 64 * 64 * 2;  // one TMA box
constexpr int kQueryStages = 2;

/// The layout of shared memory. A Q stage has two halves of 64 rows, and a KV stage has K, V and the mask.
template <int kHeadDim>
struct Memory {
  static constexpr int kOperandBytes = kHeadDim / 64 * kBoxBytes;
  static constexpr int kStageBytes = 2 * kOperandBytes + kMaskBytes;
  static constexpr int kStages = kHeadDim == 64 ? 10 : 4;
  static constexpr int kTilesAt = device::kHeaderBytes + kQueryStages * 2 * kOperandBytes;
  static constexpr int kBytes = kTilesAt + kStages * kStageBytes;

  char* shared;

  __device__ Pipeline& q_pipeline() const { return reinterpret_cast<Pipeline*>(shared)[0]; }
  __device__ Pipeline& kv_pipeline() const { return reinterpret_cast<Pipeline*>(shared)[1]; }
  __device__ char* queries(int stage, int half = 0) const {
    return shared + device::kHeaderBytes + (2 * stage + half) * kOperandBytes;
  }
  __device__ char* keys(int stage) const { return shared + kTilesAt + stage * kStageBytes; }
  __device__ char* values(int stage) const { return keys(stage) + kOperandBytes; }
  __device__ uint64_t* masks(int stage) const {
    return reinterpret_cast<uint64_t*>(values(stage) + kOperandBytes);
  }
};

struct AttentionJob {
  device::TensorMap q, k, v;
  Attention call;
  TilesView tiles;
  device::RowBlockScheduler scheduler;
};

/// One warpgroup's attention over one row block. It computes a tile's softmax while the tensor cores run the
/// previous tile's P·V. Q stays in shared memory, because ptxas 13.0 can overwrite it in registers.
template <class T, int kHeadDim>
class AttentionTile {
 public:
  using Softmax = OnlineSoftmax<T, kHeadDim, 1, kBlockN>;

  __device__ AttentionTile(Memory<kHeadDim> memory, device::PipelineConsumer& consumer, const char* queries,
                           float scale_log2, Softmax& softmax)
      : memory_(memory), consumer_(consumer), queries_(queries), scale_log2_(scale_log2), softmax_(softmax) {}

  __device__ void attend(int tiles) {
#pragma unroll 1
    while (tiles > 0) {
      const bool seen = sees_next();
      int stage = consumer_.wait();
      --tiles;
      if (seen) {
        cute::warpgroup_arrive();
        issue_qk(stage, cute::make_int_sequence<kBlockN / 2>{});
        update<0>(stage);
        rescale_and_convert();
#pragma unroll 1
        for (; tiles > 0 && sees_next(); --tiles) {
          const int before = stage;
          stage = consumer_.wait();
          cute::warpgroup_arrive();
          issue_qk(stage, cute::make_int_sequence<kBlockN / 2>{});
          issue_pv(before, cute::make_int_sequence<kHeadDim / 2>{});
          update<1>(stage);
          rescale_and_convert();
          consumer_.pipeline.consumer_release_thread(before);
        }
        cute::warpgroup_arrive();
        issue_pv(stage, cute::make_int_sequence<kHeadDim / 2>{});
        cute::warpgroup_wait<0>();
        fence(softmax_.acc_o[0]);
      }
      consumer_.pipeline.consumer_release_thread(stage);
    }
  }

 private:
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

  template <class Register, int kCount>
  static __device__ void fence(Register (&groups)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) cute::warpgroup_fence_operand(groups[i / 4][i % 4]);
  }

  /// Whether any of the warpgroup's queries has an entry in the next tile.
  __device__ bool sees_next() const {
    consumer_.pipeline.consumer_wait(consumer_.state);
    const uint64_t* own = memory_.masks(consumer_.state.stage) + threadIdx.x / 128 * 64 + threadIdx.x % 32;
    return __any_sync(~0u, (own[0] | own[32]) != 0);
  }

  template <int... kIndex>
  __device__ void issue_qk(int stage, cute::int_sequence<kIndex...> /*indices*/) {
    using Layout = device::StageLayout<Major::K>;
    using Atom = typename device::Wgmma<Element, Element, float, kBlockN>::Atom;
    const uint64_t queries = Layout::descriptor(queries_), keys = Layout::descriptor(memory_.keys(stage));
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const uint32_t offset = Layout::offset(step / 4, step % 4);
      Atom::fma(queries + offset, keys + offset, scores_[0][kIndex / 4][kIndex % 4]...,
                static_cast<cute::GMMA::ScaleOut>(step > 0));
    }
    cute::warpgroup_commit_batch();
  }

  template <int... kIndex>
  __device__ void issue_pv(int stage, cute::int_sequence<kIndex...> /*indices*/) {
    using namespace cute;
    using Layout = device::StageLayout<Major::MN>;
    using Atom = decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<kHeadDim>, _16>,
                                               Major::K, Major::MN>());
    const uint64_t values = Layout::descriptor(memory_.values(stage));
#pragma unroll
    for (int step = 0; step < kBlockN / 16; ++step) {
      const auto& a = probs_[step];
      Atom::fma(a[0], a[1], a[2], a[3], values + Layout::offset(0, step),
                softmax_.acc_o[0][kIndex / 4][kIndex % 4]...);
    }
    warpgroup_commit_batch();
  }

  /// Waits until at most `kPending` WGMMA groups are in flight, then masks the scores and takes their
  /// softmax.
  template <int kPending>
  __device__ void update(int stage) {
    const uint64_t* masks = memory_.masks(stage);
    const bool needs_mask = __any_sync(~0u, ~masks[Softmax::slice_row(0) + threadIdx.x % 16] != 0);
    cute::warpgroup_wait<kPending>();
    fence(scores_[0]);
    if (needs_mask) Softmax::apply_mask(masks, 0, scores_);
    softmax_.update(scores_, scale_log2_);
    fence(scores_[0]);
  }

  /// Rescales O and converts P to 16 bits, which must wait until no WGMMA is in flight. Without the branch,
  /// ptxas would hoist the wait above the softmax.
  __device__ void rescale_and_convert() {
    if (__any_sync(~0u, softmax_.row_scale[0][0] != 1 || softmax_.row_scale[0][1] != 1)) {
      cute::warpgroup_wait<0>();
      fence(softmax_.acc_o[0]);
      softmax_.rescale();
    }
    cute::warpgroup_wait<0>();
    fence(probs_);
#pragma unroll
    for (int step = 0; step < kBlockN / 16; ++step)
      Softmax::to_a_fragment(scores_, 0, 16 * step, probs_[step]);
    fence(softmax_.acc_o[0]);
    fence(probs_);
  }

  Memory<kHeadDim> memory_;
  device::PipelineConsumer& consumer_;
  const char* queries_;
  float scale_log2_;
  Softmax& softmax_;
  typename Softmax::Scores scores_ = {};
  uint32_t probs_[kBlockN / 16][4] = {};
};

template <class T, int kHeadDim>
struct AttentionForward : Memory<kHeadDim> {
  using Shared = Memory<kHeadDim>;
  static constexpr device::Roles kRoles{};
  struct Acc : OnlineSoftmax<T, kHeadDim, 1, kBlockN> {
    int q_stage;  ///< O is staged in Q's memory, so the epilogue releases it
  };

  const AttentionJob& job;

  __device__ int cluster_size() const { return 1; }
  __device__ device::CtaRowBlocks<TilesView> scheduler(int /*consumer*/) const {
    return {job.scheduler, job.tiles};
  }
  __device__ void initialize() const {
    Shared::q_pipeline().initialize(kQueryStages, device::kConsumerThreads);
    Shared::kv_pipeline().initialize(Shared::kStages, device::kConsumerThreads);
  }

  struct Loader {
    const AttentionForward& kernel;
    int warp;
    const AttentionJob& job = kernel.job;
    int heads = static_cast<int>(job.call.heads);
    device::PipelineState q_state, kv_state;

    __device__ void load(const device::RowBlock& block) {
      const auto load_rows = [&](const device::TensorMap& map, const Heads& x, int row, char* to,
                                 uint64_t* barrier) {
#pragma unroll
        for (int column = 0; column < kHeadDim; column += 64, to += kBoxBytes) {
          device::tma_load(map, barrier, to, column, row, x.head_stride ? block.batch % heads : 0,
                           x.batch_stride ? block.batch / heads : 0);
        }
      };
      if (threadIdx.x % 32 == 0) {
        kernel.q_pipeline().producer_acquire(q_state);
        kernel.q_pipeline().producer_expect_bytes(q_state, 2 * Shared::kOperandBytes);
        for (int half = 0; half < 2; ++half) {
          load_rows(job.q, job.call.q, block.index * kTiling.height + 64 * half,
                    kernel.queries(q_state.stage, half), kernel.q_pipeline().full_barrier(q_state));
        }
        q_state.advance(kQueryStages);
#pragma unroll 1
        for (int tile = block.first; tile < block.first + block.count;
             ++tile, kv_state.advance(Shared::kStages)) {
          const int first_key = job.tiles.column_offsets[tile];
          uint64_t* barrier = kernel.kv_pipeline().full_barrier(kv_state);
          kernel.kv_pipeline().producer_acquire(kv_state);
          kernel.kv_pipeline().producer_expect_bytes(kv_state, Shared::kStageBytes);
          load_rows(job.k, job.call.k, first_key, kernel.keys(kv_state.stage), barrier);
          load_rows(job.v, job.call.v, first_key, kernel.values(kv_state.stage), barrier);
          cute::SM90_BULK_COPY_G2S::copy(job.tiles.masks + int64_t{tile} * kTiling.height, barrier,
                                         kernel.masks(kv_state.stage), kMaskBytes);
        }
      }
      __syncwarp();
    }
    __device__ void drain() const {}
  };

  struct Mainloop {
    const AttentionForward& kernel;
    int warp;
    device::PipelineConsumer q{.pipeline = kernel.q_pipeline(), .stages = kQueryStages};
    device::PipelineConsumer kv{.pipeline = kernel.kv_pipeline(), .stages = Shared::kStages};
    float scale_log2 = static_cast<float>(kernel.job.call.scale * M_LOG2E);

    __device__ void run(const device::RowBlock& block, Acc& acc) {
      acc.q_stage = q.wait();
      AttentionTile<T, kHeadDim>(kernel, kv, kernel.queries(acc.q_stage, warp / 4), scale_log2, acc)
          .attend(block.count);
    }
  };

  struct Epilogue {
    const AttentionForward& kernel;
    int warp;
    Dense out;
    int row_block;

    __device__ Epilogue& begin(const device::RowBlock& block) {
      out = kernel.job.call.template matrix<T>(kernel.job.call.out, block.batch);
      row_block = block.index;
      return *this;
    }
    __device__ void finish(const Acc& acc) const {
      cutlass::arch::NamedBarrier::sync(128, warp / 4);  // the whole warpgroup has finished reading Q
      acc.store(device::SharedTile<kTiling.height, kHeadDim>{kernel.queries(acc.q_stage)}, out,
                int64_t{row_block} * kTiling.height, kernel.job.call);
      cute::tma_store_fence();
      kernel.q_pipeline().consumer_release_thread(acc.q_stage);
    }
    __device__ void drain() const {}
  };
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(device::kHopperThreads, 1)
    hopper_attend(const __grid_constant__ AttentionJob job) {
  extern __shared__ __align__(1024) char shared[];
  device::run_warp_specialized(AttentionForward<T, kHeadDim>{{shared}, job});
}

device::TensorMap map_of(const TensorView& x) {
  const int64_t leading = x.shape[2] > 1 ? x.strides[2] : x.shape[3];
  return device::make_tensor_map({x.data, x.dtype, leading, 1, {x.strides[0], x.strides[1]}},
                                 {x.shape[2], x.shape[3], leading, {x.shape[0], x.shape[1]}, 64, 128});
}

class HopperAttention : public TiledAttention {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name);
    require_tiled(problem);
    for (const char* name : {"q", "k", "v"}) {
      const Layout& x = problem[name];
      require(x.strides[0] >= 0 && x.strides[1] >= 0 && (x.shape[2] == 1 || x.strides[2] >= x.shape[3]), name,
              " is ", x, ", whose rows overlap or go backwards");
    }
    offers.add({}, tiled_seconds(problem, offers.context(), kTiling.height, 500e12));
  }

  HopperAttention(const Problem& problem, Planner& planner)
      : TiledAttention(problem, planner, kTiling),
        scheduler_(balance_row_blocks(
            TileCount::of(planner.context(), problem.prepared<Pattern>("mask"), kTiling).lengths,
            problem["q"].shape.drop_last(2).product(), problem.gpu().multiprocessors, 1.5)) {
    kernel_ = visit_half(problem["q"].dtype, [&]<class T>(T) {
      return head_dim_ == 64 ? hopper_attend<T, 64> : hopper_attend<T, kMaxHeadDim>;
    });

    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    const int shared_bytes = head_dim_ == 64 ? Memory<64>::kBytes : Memory<kMaxHeadDim>::kBytes;
    device::launch(context, {scheduler_.ctas, device::kHopperThreads, shared_bytes}, kernel_,
                   {map_of(call["q"]), map_of(call["k"]), map_of(call["v"]), Attention(call),
                    tiles(context, call), scheduler_});
  }

 private:
  void (*kernel_)(AttentionJob);
  device::RowBlockScheduler scheduler_;
};

const KernelOf<HopperAttention> kernel({.name = "cute.hopper", .operators = "sparse_attention"});

}  // namespace
}  // namespace opsmith::sparse
