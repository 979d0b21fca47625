// 2:4 on Hopper's sparse WGMMA. Only the A operand can be sparse, so the weight is A. The two CTAs of a
// cluster take different output features, and multicast x.
#include <cutlass/arch/reg_reconfig.h>

#include "../estimate.h"
#include "../transposed_epilogue.cuh"
#include "../two_four.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::Major;
using device::Pipeline;

constexpr int kDepth = MetadataView::kSide;  // the columns of a stage

struct TwoFourJob {
  TransposedOutput out;
  device::TensorMap values, x;
  MetadataView metadata;
  device::TileScheduler scheduler;  ///< its m counts features, and its n rows of x
  int stages;
  int k_tiles;
};

/// A tile's shape. A stage holds x, then the weight's values, then their metadata.
struct Shape {
  int features;
  int rows;

  OPSMITH_HOST_DEVICE constexpr int values_at() const { return rows * kDepth * 2; }
  OPSMITH_HOST_DEVICE constexpr int metadata_at() const { return values_at() + features * kDepth; }
  OPSMITH_HOST_DEVICE constexpr int metadata_bytes() const {
    return features / MetadataView::kSide * MetadataView::kTileBytes;
  }
  OPSMITH_HOST_DEVICE constexpr int stage_bytes() const { return metadata_at() + metadata_bytes(); }
};

template <class Visit>
__device__ void for_each_tile(const device::TileScheduler& scheduler, const Visit& visit) {
  const int paired = scheduler.cluster_size() - 1;
#pragma unroll 1
  for (uint32_t index = blockIdx.x >> paired; index < scheduler.count; index += gridDim.x >> paired)
    visit(scheduler.tile(index, blockIdx.x & paired));
}

__device__ void produce(const TwoFourJob& job, Shape shape, Pipeline& pipeline, char* stages) {
  const bool paired = job.scheduler.cluster_size() > 1;
  const int own_row = paired ? blockIdx.x % 2 * shape.rows / 2 : 0;
  device::PipelineState state;
  for_each_tile(job.scheduler, [&](const device::Tile& tile) {
    const int feature = tile.m * shape.features;
    const int row = tile.n * shape.rows + own_row;
#pragma unroll 1
    for (int step = 0; step < job.k_tiles; ++step, state.advance(job.stages)) {
      char* stage = stages + state.stage * shape.stage_bytes();
      uint64_t* barrier = pipeline.full_barrier(state);
      pipeline.producer_acquire(state);
      pipeline.producer_expect_bytes(state, shape.stage_bytes());
      if (paired) {
        device::tma_load_multicast(job.x, barrier, stage + own_row * kDepth * 2, step * kDepth, row);
      } else {
        device::tma_load(job.x, barrier, stage, step * kDepth, row);
      }
      device::tma_load(job.values, barrier, stage + shape.values_at(), step * kDepth / 2, feature);
      cute::SM90_BULK_COPY_G2S::copy(
          job.metadata.words + job.metadata.first_word(feature / MetadataView::kSide, step), barrier,
          stage + shape.metadata_at(), shape.metadata_bytes());
    }
  });
  // The other block's consumers signal our barriers, which must exist until they have.
#pragma unroll 1
  for (int i = 0; paired && i < job.stages; ++i, state.advance(job.stages)) pipeline.producer_acquire(state);
}

/// Issues acc (+)= values · x over one half of a stage's columns.
template <class T, int kRows, int kHalf, int... kIndex>
__device__ void multiply_half(uint64_t values, uint64_t x, uint32_t metadata, float* acc, bool accumulate,
                              cute::int_sequence<kIndex...> /*indices*/) {
  using namespace cute;
  constexpr auto kOne = GMMA::ScaleIn::One;
  using Atom =
      decltype(GMMA::ss_op_selector_sparse<T, T, float, cute::Shape<_64, Int<kRows>, _32>, Major::K, Major::K,
                                           kOne, kOne, static_cast<GMMA::SparseSel>(kHalf)>());
  Atom::fma(values + 2 * kHalf, x + 4 * kHalf, acc[kIndex]..., metadata,
            static_cast<GMMA::ScaleOut>(accumulate));
}

/// The metadata is in registers, which mustn't change under a WGMMA in flight. So the warpgroup waits for
/// each stage's WGMMAs, while the other warpgroup keeps the tensor cores busy.
template <class T, class Acc>
__device__ void multiply(device::PipelineConsumer& consumer, const char* metadata, Acc& acc) {
  using Values = device::StageLayout<Major::K, kDepth>;
  constexpr int kRows = Acc::kColumns;
  constexpr cute::make_int_sequence<kRows / 2> kEach;
  const uint64_t first_values = Values::descriptor(consumer.a);
  const uint64_t first_x = device::StageLayout<Major::K>::descriptor(consumer.b);
  int block = 0;
#pragma unroll 1
  do {
    const int stage = consumer.wait();
    const uint32_t step = stage * consumer.stage_bytes / 16;
    uint32_t words[Acc::kSlices];
#pragma unroll
    for (int slice = 0; slice < Acc::kSlices; ++slice) {
      words[slice] = reinterpret_cast<const uint32_t*>(
          metadata + stage * consumer.stage_bytes)[slice * MetadataView::kWordsInTile + threadIdx.x % 128];
      cute::warpgroup_fence_operand(words[slice]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Acc::kSlices; ++slice) {
      const uint64_t values = first_values + (step + Values::offset(slice, 0));
      multiply_half<T, kRows, 0>(values, first_x + step, words[slice], acc.values[slice], block > 0, kEach);
      multiply_half<T, kRows, 1>(values, first_x + step, words[slice], acc.values[slice], true, kEach);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    consumer.pipeline.consumer_release_thread(stage, consumer.cluster_size > 1);
  } while (++block < consumer.k_tiles);
#pragma unroll
  for (int i = 0; i < Acc::kSlices * kRows / 2; ++i)
    cute::warpgroup_fence_operand(acc.values[i / (kRows / 2)][i % (kRows / 2)]);
}

template <class Acc>
__device__ void consume(const TwoFourJob& job, Shape shape, Pipeline& pipeline, char* stages, int group) {
  const int own_feature = group * shape.features / 2;
  device::PipelineConsumer consumer{.pipeline = pipeline,
                                    .a = stages + shape.values_at() + own_feature * kDepth,
                                    .b = stages,
                                    .stage_bytes = shape.stage_bytes(),
                                    .stages = job.stages,
                                    .cluster_size = job.scheduler.cluster_size(),
                                    .k_tiles = job.k_tiles};
  const char* metadata = stages + shape.metadata_at() + group * shape.metadata_bytes() / 2;
  TransposedEpilogue<Acc, 64> epilogue(job.out, stages + job.stages * shape.stage_bytes(), threadIdx.x);
  for_each_tile(job.scheduler, [&](const device::Tile& tile) {
    epilogue.begin(tile.m * shape.features + own_feature, tile.n * shape.rows);
    Acc acc;
    job.out.call.a.dtype == DType::bfloat16 ? multiply<cute::bfloat16_t>(consumer, metadata, acc)
                                            : multiply<cute::half_t>(consumer, metadata, acc);
    epilogue.finish(acc);
  });
  epilogue.drain();
}

template <int kFeatures, int kRows>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_two_four(const __grid_constant__ TwoFourJob job) {
  static_assert(MetadataView::kWholeRows % (2 * kFeatures) == 0);
  constexpr Shape kShape{kFeatures, kRows};
  extern __shared__ __align__(1024) char shared[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < job.stages)
    pipeline.initialize(threadIdx.x, device::kConsumerThreads * job.scheduler.cluster_size());
  if (job.scheduler.cluster_size() > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  device::pdl_wait();
  if (warp >= device::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == device::kConsumerWarps && cute::elect_one_sync())
      produce(job, kShape, pipeline, shared + device::kHeaderBytes);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<device::Accumulators<kFeatures / 128, kRows>>(job, kShape, pipeline,
                                                          shared + device::kHeaderBytes, warp / 4);
  }
}

struct Compiled {
  Shape shape;
  void (*kernel)(TwoFourJob);
};
const Compiled kCompiled[] = {{{128, 256}, hopper_two_four<128, 256>},
                              {{256, 128}, hopper_two_four<256, 128>},
                              {{128, 64}, hopper_two_four<128, 64>}};

const Compiled& compiled_for(const Config& config) {
  for (const Compiled& each : kCompiled) {
    if (each.shape.features == config["units"] && each.shape.rows == config["rows"]) return each;
  }
  throw Unsupported("it has no tile of ", config["units"], " units by ", config["rows"], " rows");
}

class HopperTwoFour : public TwoFourPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TransposedOutput::require_suited(problem, gemm);
    const double others = other_seconds(problem, offers.context());
    for (const auto& [shape, kernel] : kCompiled) {
      const int64_t tiles = ceil_div(gemm.n, shape.features) * ceil_div(gemm.m, shape.rows);
      const int64_t stages = ceil_div(tiles, problem.gpu().multiprocessors) * (ceil_div(gemm.k, kDepth) + 2);
      // Shared memory bounds it: the tensor cores read the rows once for every 64 features.
      const double on_chip =
          static_cast<double>(stages) * shape.features * (shape.rows + 32) / estimate::kSparseStageRate;
      const double seconds =
          others + estimate::kLaunchSeconds + std::max(on_chip, estimate::pass(problem.bytes()));
      if (gemm.n > shape.features && gemm.m > 64)
        offers.add({{"units", shape.features}, {"rows", shape.rows}, {"pair", 1}}, seconds);
      offers.add({{"units", shape.features}, {"rows", shape.rows}, {"pair", 0}}, 1.05 * seconds);
    }
  }

  HopperTwoFour(const Problem& problem, Planner& planner)
      : TwoFourPlan(problem, planner), compiled_(compiled_for(planner.config())) {
    constexpr int kBesideStages = device::kHeaderBytes + TransposedOutput::kSharedBytes;
    constexpr int kRasterGroup = 2;
    const Shape shape = compiled_.shape;
    const int cluster = planner.config()["pair"] ? 2 : 1;
    fixed_.scheduler = {cluster == 2 ? device::ClusterShape::m2n1 : device::ClusterShape::m1n1,
                        ceil_div(gemm().n, int64_t{shape.features} * cluster),
                        ceil_div(gemm().m, shape.rows),
                        kRasterGroup,
                        1,
                        1};
    fixed_.stages = std::min((problem.gpu().shared_memory_per_block - kBesideStages) / shape.stage_bytes(),
                             device::kMaxStages);
    fixed_.k_tiles = static_cast<int>(ceil_div(gemm().k, kDepth));
    const int64_t waves = ceil_div(fixed_.scheduler.count, problem.gpu().multiprocessors / cluster);
    grid_ = {ceil_div(fixed_.scheduler.count, waves) * cluster, device::kHopperThreads,
             kBesideStages + fixed_.stages * shape.stage_bytes(), cluster};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), compiled_.kernel);
  }

 private:
  void multiply(const Context& context, const GemmCall& call, const MetadataView& metadata) const override {
    const auto [features, rows] = compiled_.shape;
    const int64_t pitch = call.b.row_stride;
    TwoFourJob job = fixed_;
    job.out = TransposedOutput::of(gemm(), call, 64);
    job.values = device::make_tensor_map(call.b, {call.n, pitch, pitch, {1, 1}, features, kDepth});
    job.x = device::make_tensor_map(
        call.a, {call.m, call.k, gemm().a.leading(), {1, 1}, rows / grid_.cluster, kDepth * 2});
    job.metadata = metadata;
    device::launch(context, grid_, compiled_.kernel, job);
  }

  const Compiled& compiled_;
  TwoFourJob fixed_{};
  device::Grid grid_{};
};

const KernelOf<HopperTwoFour> kernel({.name = "cute.hopper_two_four", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
