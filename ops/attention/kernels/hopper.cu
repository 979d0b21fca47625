// Attention by tiles on Hopper. Blocks are persistent. One warp has the copy engine bring each band's
// queries, and then each tile's keys, values and mask. Two warpgroups take 64 of the queries each.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "../running_rows.cuh"
#include "../tiled.h"
#include "opsmith/device/band_deal.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::Major;
using Ring = device::Pipeline<device::kMaxStages>;

constexpr Cut kCut{128, kKeys};
constexpr int kMaskBytes = kCut.height * sizeof(uint64_t);

constexpr int kPieceBytes = 64 * 64 * 2;  // what one copy brings
constexpr int kQueryStages = 2;

/// Of shared memory. A stage of either ring has two operands of 64 rows: halves of the queries, or keys and
/// values.
template <int kDim>
struct Memory {
  static constexpr int kOperandBytes = kDim / 64 * kPieceBytes;
  static constexpr int kStageBytes = 2 * kOperandBytes + kMaskBytes;
  static constexpr int kStages = kDim == 64 ? 10 : 4;
  static constexpr int kTilesAt = device::kStagesOffset + kQueryStages * 2 * kOperandBytes;
  static constexpr int kBytes = kTilesAt + kStages * kStageBytes;

  char* shared;

  __device__ Ring& query_ring() const { return reinterpret_cast<Ring*>(shared)[0]; }
  __device__ Ring& tile_ring() const { return reinterpret_cast<Ring*>(shared)[1]; }
  __device__ char* queries(int stage, int half = 0) const {
    return shared + device::kStagesOffset + (2 * stage + half) * kOperandBytes;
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
  BandDeal deal;
};

template <int kDim>
__device__ void produce(const AttentionJob& job, Memory<kDim> memory) {
  const auto heads = static_cast<int>(job.call.heads);
  device::RingPosition queries, position;
  job.deal.for_each(job.tiles, blockIdx.x, [&](const Band& band) {
    const auto copy = [&](const device::TensorMap& map, const Heads& x, int row, char* to,
                          uint64_t* arrival) {
      constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
      for (int left = 0; left < kDim; left += 64, to += kPieceBytes) {
        cute::SM90_TMA_LOAD_4D::copy(&map, arrival, kHint, to, left, row,
                                     x.head_stride ? band.group % heads : 0,
                                     x.batch_stride ? band.group / heads : 0);
      }
    };
    if (threadIdx.x % 32 == 0) {
      memory.query_ring().wait_until_empty(queries);
      memory.query_ring().expect(queries, 2 * memory.kOperandBytes);
      for (int half = 0; half < 2; ++half) {
        copy(job.q, job.call.q, band.index * kCut.height + 64 * half, memory.queries(queries.stage, half),
             memory.query_ring().arrival_barrier(queries));
      }
      queries.advance(kQueryStages);
#pragma unroll 1
      for (int tile = band.first; tile < band.first + band.count; ++tile, position.advance(memory.kStages)) {
        const int first_key = job.tiles.lefts[tile];
        uint64_t* arrival = memory.tile_ring().arrival_barrier(position);
        memory.tile_ring().wait_until_empty(position);
        memory.tile_ring().expect(position, memory.kStageBytes);
        copy(job.k, job.call.k, first_key, memory.keys(position.stage), arrival);
        copy(job.v, job.call.v, first_key, memory.values(position.stage), arrival);
        cute::SM90_BULK_COPY_G2S::copy(job.tiles.masks + int64_t{tile} * kCut.height, arrival,
                                       memory.masks(position.stage), kMaskBytes);
      }
    }
    __syncwarp();
  });
}

/// A warpgroup's way through one band. It weighs a tile's scores while the tensor cores add in the values of
/// the tile before. The queries stay in shared memory: in registers, ptxas 13.0 can overwrite them between
/// tiles.
template <class T, int kDim>
class BandOfQueries {
 public:
  using Rows = RunningRows<T, kDim, 1, kKeys>;

  __device__ BandOfQueries(Memory<kDim> memory, device::StageReader& reader, const char* queries,
                           float scale_log2)
      : memory_(memory), reader_(reader), queries_(queries), scale_log2_(scale_log2) {}

  __device__ void attend(int tiles) {
#pragma unroll 1
    while (tiles > 0) {
      const bool seen = sees_next();
      int stage = reader_.acquire();
      --tiles;
      if (seen) {
        cute::warpgroup_arrive();
        queue_scores(stage, cute::make_int_sequence<kKeys / 2>{});
        weigh<0>(stage);
        settle();
#pragma unroll 1
        for (; tiles > 0 && sees_next(); --tiles) {
          const int before = stage;
          stage = reader_.acquire();
          cute::warpgroup_arrive();
          queue_scores(stage, cute::make_int_sequence<kKeys / 2>{});
          queue_values(before, cute::make_int_sequence<kDim / 2>{});
          weigh<1>(stage);
          settle();
          reader_.pipeline.release_by_thread(before);
        }
        cute::warpgroup_arrive();
        queue_values(stage, cute::make_int_sequence<kDim / 2>{});
        cute::warpgroup_wait<0>();
        fence(rows.sums[0]);
      }
      reader_.pipeline.release_by_thread(stage);
    }
  }

  Rows rows;

 private:
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

  template <class Register, int kCount>
  static __device__ void fence(Register (&groups)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) cute::warpgroup_fence_operand(groups[i / 4][i % 4]);
  }

  /// Whether any of the warpgroup's queries has an entry in the next tile.
  __device__ bool sees_next() const {
    reader_.pipeline.wait_until_full(reader_.position);
    const uint64_t* own = memory_.masks(reader_.position.stage) + threadIdx.x / 128 * 64 + threadIdx.x % 32;
    return __any_sync(~0u, (own[0] | own[32]) != 0);
  }

  template <int... kIndex>
  __device__ void queue_scores(int stage, cute::int_sequence<kIndex...> /*indices*/) {
    using Layout = device::StageLayout<Major::K>;
    using Atom = typename device::Wgmma<Element, Element, float, kKeys>::Atom;
    const uint64_t queries = Layout::descriptor(queries_), keys = Layout::descriptor(memory_.keys(stage));
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const uint32_t offset = Layout::offset(step / 4, step % 4);
      Atom::fma(queries + offset, keys + offset, scores_[0][kIndex / 4][kIndex % 4]...,
                static_cast<cute::GMMA::ScaleOut>(step > 0));
    }
    cute::warpgroup_commit_batch();
  }

  template <int... kIndex>
  __device__ void queue_values(int stage, cute::int_sequence<kIndex...> /*indices*/) {
    using namespace cute;
    using Layout = device::StageLayout<Major::MN>;
    using Atom = decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<kDim>, _16>, Major::K,
                                               Major::MN>());
    const uint64_t values = Layout::descriptor(memory_.values(stage));
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const auto& a = weights_[step];
      Atom::fma(a[0], a[1], a[2], a[3], values + Layout::offset(0, step),
                rows.sums[0][kIndex / 4][kIndex % 4]...);
    }
    warpgroup_commit_batch();
  }

  /// Once no more than `kPending` products are left.
  template <int kPending>
  __device__ void weigh(int stage) {
    const uint64_t* masks = memory_.masks(stage);
    const bool has_gaps = __any_sync(~0u, ~masks[Rows::top(0) + threadIdx.x % 16] != 0);
    cute::warpgroup_wait<kPending>();
    fence(scores_[0]);
    if (has_gaps) Rows::hide(masks, 0, scores_);
    rows.weigh(scores_, scale_log2_);
    fence(scores_[0]);
  }

  /// What must wait until no product is running. Without the branch, ptxas would move the wait above the
  /// weighing.
  __device__ void settle() {
    if (__any_sync(~0u, rows.decays[0][0] != 1 || rows.decays[0][1] != 1)) {
      cute::warpgroup_wait<0>();
      fence(rows.sums[0]);
      rows.rescale();
    }
    cute::warpgroup_wait<0>();
    fence(weights_);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) Rows::as_operand(scores_, 0, 16 * step, weights_[step]);
    fence(rows.sums[0]);
    fence(weights_);
  }

  Memory<kDim> memory_;
  device::StageReader& reader_;
  const char* queries_;
  float scale_log2_;
  typename Rows::Scores scores_ = {};
  uint32_t weights_[kKeys / 16][4] = {};
};

template <class T, int kDim>
__device__ void consume(const AttentionJob& job, Memory<kDim> memory, int group) {
  device::StageReader queries{.pipeline = memory.query_ring(), .stages = kQueryStages};
  device::StageReader tiles{.pipeline = memory.tile_ring(), .stages = memory.kStages};
  const auto scale_log2 = static_cast<float>(job.call.scale * M_LOG2E);
  job.deal.for_each(job.tiles, blockIdx.x, [&](const Band& band) {
    const Dense out = job.call.matrix<T>(job.call.out, band.group);
    const int stage = queries.acquire();
    BandOfQueries<T, kDim> own(memory, tiles, memory.queries(stage, group), scale_log2);
    own.attend(band.count);
    cutlass::arch::NamedBarrier::sync(128, group);  // the results go out through the queries' memory
    own.rows.store(device::SharedTile<kCut.height, kDim>{memory.queries(stage)}, out,
                   int64_t{band.index} * kCut.height, job.call);
    cute::tma_store_fence();
    queries.pipeline.release_by_thread(stage);
  });
}

template <class T, int kDim>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_attend(const __grid_constant__ AttentionJob job) {
  extern __shared__ __align__(1024) char shared[];
  const Memory<kDim> memory{shared};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < kQueryStages) memory.query_ring().initialize(threadIdx.x, device::kConsumerThreads);
  if (threadIdx.x < memory.kStages) memory.tile_ring().initialize(threadIdx.x, device::kConsumerThreads);
  __syncthreads();
  device::await_previous_kernel();
  if (warp >= device::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == device::kConsumerWarps) produce(job, memory);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<T>(job, memory, warp / 4);
  }
}

device::TensorMap map_of(const TensorView& x) {
  const int64_t leading = x.shape[2] > 1 ? x.strides[2] : x.shape[3];
  return device::make_tensor_map({x.data, x.dtype, leading, 1, {x.strides[0], x.strides[1]}},
                                 {x.shape[2], x.shape[3], leading, {x.shape[0], x.shape[1]}, 64, 128});
}

class HopperAttention : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name);
    require_tiled(problem);
    for (const char* name : {"q", "k", "v"}) {
      const Layout& x = problem[name];
      require(x.strides[0] >= 0 && x.strides[1] >= 0 && (x.shape[2] == 1 || x.strides[2] >= x.shape[3]), name,
              " is ", x, ", whose rows overlap or go backwards");
    }
    offers.add({}, tiled_seconds(problem, offers.context(), kCut.height, 500e12));
  }

  HopperAttention(const Problem& problem, Planner& planner)
      : dim_(dim_of(problem)),
        kernel_(problem["q"].dtype == DType::float16 ? pick<__half>() : pick<__nv_bfloat16>()),
        deal_(BandDeal::fairest(
            TileCount::of(planner.context(), problem.prepared<Pattern>("mask"), kCut).lengths,
            problem["q"].shape.drop_last(2).product(), problem.gpu().multiprocessors, 1.5)) {
    explain_tiles(problem, planner, kCut);
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

  void prepare(const Context& context, const Call& call) const override { tiles(context, call); }

  void run(const Context& context, const Call& call) const override {
    const int shared_bytes = dim_ == 64 ? Memory<64>::kBytes : Memory<kWidest>::kBytes;
    device::launch(context, {deal_.blocks, device::kHopperThreads, shared_bytes}, kernel_,
                   {map_of(call["q"]), map_of(call["k"]), map_of(call["v"]), Attention(call),
                    tiles(context, call), deal_});
  }

 private:
  using Function = void (*)(AttentionJob);

  template <class T>
  Function pick() const {
    return dim_ == 64 ? hopper_attend<T, 64> : hopper_attend<T, kWidest>;
  }

  static const TilesView& tiles(const Context& context, const Call& call) {
    return Tiles::of(context, call.prepared<Pattern>("mask"), kCut).view;
  }

  int dim_;
  Function kernel_;
  BandDeal deal_;
};

const KernelOf<HopperAttention> kernel({.name = "cute.hopper", .operators = "sparse_attention"});

}  // namespace
}  // namespace opsmith::sparse
