// Attention by tiles on Hopper. Blocks are persistent. One warp has the copy engine fill a ring, with a
// band's queries and then each tile's keys, values and mask. Two warpgroups each keep 64 of the queries in
// registers, and one's softmax runs while the other has the tensor cores.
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
using Piece = device::SharedTile<64, 64>;  // what one copy brings

constexpr Cut kCut{128, kKeys};
constexpr int kMaskBytes = kCut.height * sizeof(uint64_t);

/// A stage has two operands of 64 rows: keys and values, or the two halves of the queries.
constexpr int operand_bytes(int dim) { return dim / 64 * Piece::kBytes; }
constexpr int stage_bytes(int dim) { return 2 * operand_bytes(dim) + kMaskBytes; }
constexpr int stages_for(int dim) { return dim == 64 ? 10 : 5; }
constexpr int staging_at(int dim) { return stages_for(dim) * stage_bytes(dim); }

struct AttentionJob {
  device::TensorMap q, k, v;
  Attention call;
  TilesView tiles;
  BandDeal deal;
};

template <int kDim>
__device__ void produce(const AttentionJob& job, Ring& ring, char* stages) {
  const auto heads = static_cast<int>(job.call.heads);
  device::RingPosition position;
  job.deal.for_each(job.tiles, [&](const Band& band) {
    const auto copy = [&](const device::TensorMap& map, const Heads& x, int row, int which) {
      constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
      char* to = stages + position.stage * stage_bytes(kDim) + which * operand_bytes(kDim);
#pragma unroll
      for (int left = 0; left < kDim; left += 64, to += Piece::kBytes) {
        cute::SM90_TMA_LOAD_4D::copy(&map, ring.arrival_barrier(position), kHint, to, left, row,
                                     x.head_stride ? band.group % heads : 0,
                                     x.batch_stride ? band.group / heads : 0);
      }
    };
    if (threadIdx.x % 32 == 0) {
      ring.wait_until_empty(position);
      ring.expect(position, 2 * operand_bytes(kDim));
      copy(job.q, job.call.q, band.index * kCut.height, 0);
      copy(job.q, job.call.q, band.index * kCut.height + 64, 1);
      position.advance(stages_for(kDim));
#pragma unroll 1
      for (int tile = band.first; tile < band.first + band.count;
           ++tile, position.advance(stages_for(kDim))) {
        const int first_key = job.tiles.lefts[tile];
        ring.wait_until_empty(position);
        ring.expect(position, stage_bytes(kDim));
        copy(job.k, job.call.k, first_key, 0);
        copy(job.v, job.call.v, first_key, 1);
        cute::SM90_BULK_COPY_G2S::copy(
            job.tiles.masks + int64_t{tile} * kCut.height, ring.arrival_barrier(position),
            stages + (position.stage + 1) * stage_bytes(kDim) - kMaskBytes, kMaskBytes);
      }
    }
    __syncwarp();
  });
}

/// sums (+)= a·b, where a is `kSteps` times 16 columns in registers, and b is in pieces of shared memory.
template <class T, Major kMajor, int kSteps, int kGroups, int... kIndex>
__device__ void multiply(uint32_t (&a)[kSteps][4], const char* b, float (&sums)[kGroups][4], bool accumulate,
                         cute::int_sequence<kIndex...> /*indices*/) {
  using namespace cute;
  using Element = std::conditional_t<std::is_same_v<T, __half>, half_t, bfloat16_t>;
  using Atom = decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<8 * kGroups>, _16>,
                                             Major::K, kMajor>());
  using Layout = device::StageLayout<kMajor>;
  const uint64_t first = Layout::descriptor(b);
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) warpgroup_fence_operand(a[i / 4][i % 4]);
  (warpgroup_fence_operand(sums[kIndex / 4][kIndex % 4]), ...);
  warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Atom::fma(a[step][0], a[step][1], a[step][2], a[step][3], first + Layout::offset(step / 4, step % 4),
              sums[kIndex / 4][kIndex % 4]..., static_cast<GMMA::ScaleOut>(accumulate || step > 0));
  }
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  (warpgroup_fence_operand(sums[kIndex / 4][kIndex % 4]), ...);
}

template <class T, int kDim>
__device__ void consume(const AttentionJob& job, Ring& ring, char* stages, int group) {
  using Rows = RunningRows<T, kDim, 1, kKeys>;
  const auto scale_log2 = static_cast<float>(job.call.scale * M_LOG2E);
  device::StageReader reader{.pipeline = ring, .stages = stages_for(kDim), .cluster = 1};
  typename Rows::Scores scores = {};
  job.deal.for_each(job.tiles, [&](const Band& band) {
    uint32_t queries[kDim / 16][4];
    int stage = reader.acquire();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const Piece piece{stages + stage * stage_bytes(kDim) + group * operand_bytes(kDim) +
                        step / 4 * Piece::kBytes};
      piece.read(Rows::top(0) % 64, step % 4 * 16, queries[step]);
    }
    cute::tma_store_fence();  // orders those reads before the copy that will refill the stage
    __syncwarp();
    reader.release(stage);

    Rows rows;
#pragma unroll 1
    for (int left = band.count; left > 0; --left) {
      stage = reader.acquire();
      const char* keys = stages + stage * stage_bytes(kDim);
      const auto* masks = reinterpret_cast<const uint64_t*>(keys + 2 * operand_bytes(kDim));
      const uint64_t* own = masks + 64 * group + threadIdx.x % 32;
      if (__any_sync(~0u, (own[0] | own[32]) != 0)) {
        multiply<T, Major::K>(queries, keys, scores[0], false, cute::make_int_sequence<kKeys / 2>{});
        if (__any_sync(~0u, ~masks[Rows::top(0) + threadIdx.x % 16] != 0)) Rows::hide(masks, 0, scores);
        rows.weigh(scores, scale_log2);
        uint32_t weights[kKeys / 16][4];
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) Rows::as_operand(scores, 0, 16 * step, weights[step]);
        multiply<T, Major::MN>(weights, keys + operand_bytes(kDim), rows.sums[0], true,
                               cute::make_int_sequence<kDim / 2>{});
      }
      __syncwarp();
      reader.release(stage);
    }
    rows.store(device::SharedTile<kCut.height, kDim>{stages + staging_at(kDim)},
               job.call.matrix<T>(job.call.out, band.group), int64_t{band.index} * kCut.height, job.call);
    __syncwarp();
  });
}

template <class T, int kDim>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_attend(const __grid_constant__ AttentionJob job) {
  extern __shared__ __align__(1024) char shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < stages_for(kDim)) ring.initialize(threadIdx.x, device::kConsumerWarps);
  __syncthreads();
  device::await_previous_kernel();
  if (warp >= device::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == device::kConsumerWarps) produce<kDim>(job, ring, shared + device::kStagesOffset);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<T, kDim>(job, ring, shared + device::kStagesOffset, warp / 4);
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
        deal_(BandDeal::fairest(TileCount::of(planner.context(), problem.prepared<Pattern>("mask"), kCut),
                                problem["q"].shape.drop_last(2).product(), problem.gpu().multiprocessors,
                                1.5)) {
    explain_tiles(problem, planner, kCut);
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

  void prepare(const Context& context, const Call& call) const override { tiles(context, call); }

  void run(const Context& context, const Call& call) const override {
    const int shared_bytes = device::kStagesOffset + staging_at(dim_) + 2 * operand_bytes(dim_);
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
