// 2:4 on Hopper's sparse WGMMA. Only the A operand can be sparse, so the weight is A. The two CTAs of a
// cluster take different output features, and multicast x.
#include "../estimate.h"
#include "../transposed_epilogue.cuh"
#include "../two_four.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/device/warp_specialized.cuh"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::Major;
using device::Pipeline;

constexpr int kTileK = MetadataView::kSide;  // the columns of a stage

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

  OPSMITH_HOST_DEVICE constexpr int values_at() const { return rows * kTileK * 2; }
  OPSMITH_HOST_DEVICE constexpr int metadata_at() const { return values_at() + features * kTileK; }
  OPSMITH_HOST_DEVICE constexpr int metadata_bytes() const {
    return features / MetadataView::kSide * MetadataView::kTileBytes;
  }
  OPSMITH_HOST_DEVICE constexpr int stage_bytes() const { return metadata_at() + metadata_bytes(); }
};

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
__device__ void sparse_mainloop(device::PipelineConsumer& consumer, const char* metadata, Acc& acc) {
  using Values = device::StageLayout<Major::K, kTileK>;
  constexpr int kRows = Acc::kColumns;
  constexpr cute::make_int_sequence<kRows / 2> kEach;
  const uint64_t first_values = Values::descriptor(consumer.a);
  const uint64_t first_x = device::StageLayout<Major::K>::descriptor(consumer.b);
  int k_tile = 0;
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
      multiply_half<T, kRows, 0>(values, first_x + step, words[slice], acc.values[slice], k_tile > 0, kEach);
      multiply_half<T, kRows, 1>(values, first_x + step, words[slice], acc.values[slice], true, kEach);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    consumer.pipeline.consumer_release_thread(stage, consumer.cluster_size > 1);
  } while (++k_tile < consumer.k_tiles);
#pragma unroll
  for (int i = 0; i < Acc::kSlices * kRows / 2; ++i)
    cute::warpgroup_fence_operand(acc.values[i / (kRows / 2)][i % (kRows / 2)]);
}

template <int kFeatures, int kRows>
struct TwoFourGemm {
  static_assert(MetadataView::kWholeRows % (2 * kFeatures) == 0);
  using Acc = device::Accumulators<kFeatures / 128, kRows>;
  static constexpr device::Roles kRoles{.elect_one = true};

  const TwoFourJob& job;
  Pipeline& pipeline;
  char* stages;

  static __device__ constexpr Shape shape() { return {kFeatures, kRows}; }
  __device__ int cluster_size() const { return job.scheduler.cluster_size(); }
  __device__ device::CtaTiles scheduler(int /*consumer*/) const { return {job.scheduler}; }
  __device__ void initialize() const {
    pipeline.initialize(job.stages, device::kConsumerThreads * cluster_size());
  }

  struct Loader {
    const TwoFourGemm& gemm;
    int warp;
    const TwoFourJob& job = gemm.job;
    bool multicast = gemm.cluster_size() > 1;
    int own_row = multicast ? blockIdx.x % 2 * kRows / 2 : 0;
    device::PipelineState state;

    __device__ void load(const device::Tile& tile) {
      const int feature = tile.m * kFeatures;
      const int row = tile.n * kRows + own_row;
#pragma unroll 1
      for (int k_tile = 0; k_tile < job.k_tiles; ++k_tile, state.advance(job.stages)) {
        char* stage = gemm.stages + state.stage * shape().stage_bytes();
        uint64_t* barrier = gemm.pipeline.full_barrier(state);
        gemm.pipeline.producer_acquire(state);
        gemm.pipeline.producer_expect_bytes(state, shape().stage_bytes());
        if (multicast) {
          device::tma_load_multicast(job.x, barrier, stage + own_row * kTileK * 2, k_tile * kTileK, row);
        } else {
          device::tma_load(job.x, barrier, stage, k_tile * kTileK, row);
        }
        device::tma_load(job.values, barrier, stage + shape().values_at(), k_tile * kTileK / 2, feature);
        cute::SM90_BULK_COPY_G2S::copy(
            job.metadata.words + job.metadata.first_word(feature / MetadataView::kSide, k_tile), barrier,
            stage + shape().metadata_at(), shape().metadata_bytes());
      }
    }
    __device__ void drain() {
      if (multicast) gemm.pipeline.producer_tail(state, job.stages);
    }
  };

  struct Mainloop {
    const TwoFourGemm& gemm;
    int warp;
    device::PipelineConsumer consumer{
        gemm.pipeline,   gemm.stages + shape().values_at() + warp / 4 * kFeatures / 2 * kTileK,
        gemm.stages,     shape().stage_bytes(),
        gemm.job.stages, gemm.cluster_size(),
        gemm.job.k_tiles};
    const char* metadata = gemm.stages + shape().metadata_at() + warp / 4 * shape().metadata_bytes() / 2;

    __device__ void run(const device::Tile& /*tile*/, Acc& acc) {
      gemm.job.out.call.a.dtype == DType::bfloat16
          ? sparse_mainloop<cute::bfloat16_t>(consumer, metadata, acc)
          : sparse_mainloop<cute::half_t>(consumer, metadata, acc);
    }
  };

  struct Epilogue : TransposedEpilogue<Acc, 64> {
    int own_feature;

    __device__ Epilogue(const TwoFourGemm& gemm, int warp)
        : Epilogue::TransposedEpilogue(gemm.job.out, gemm.stages + gemm.job.stages * shape().stage_bytes(),
                                       threadIdx.x),
          own_feature(warp / 4 * kFeatures / 2) {}
    __device__ Epilogue& begin(const device::Tile& tile) {
      this->begin_at(tile.m * kFeatures + own_feature, tile.n * kRows);
      return *this;
    }
  };
};

template <int kFeatures, int kRows>
__global__ void __launch_bounds__(device::kHopperThreads, 1)
    hopper_two_four(const __grid_constant__ TwoFourJob job) {
  extern __shared__ __align__(1024) char shared[];
  device::run_warp_specialized(TwoFourGemm<kFeatures, kRows>{job, *reinterpret_cast<Pipeline*>(shared),
                                                             shared + device::kHeaderBytes});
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
      const int64_t stages = ceil_div(tiles, problem.gpu().multiprocessors) * (ceil_div(gemm.k, kTileK) + 2);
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
    fixed_.k_tiles = static_cast<int>(ceil_div(gemm().k, kTileK));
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
    job.values = device::make_tensor_map(call.b, {call.n, pitch, pitch, {1, 1}, features, kTileK});
    job.x = device::make_tensor_map(
        call.a, {call.m, call.k, gemm().a.leading(), {1, 1}, rows / grid_.cluster, kTileK * 2});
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
