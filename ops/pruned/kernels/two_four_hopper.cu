// 2:4 on Hopper's sparse WGMMA, in the dense GEMM's pipeline and with its order of tiles. Only the first
// operand can be sparse, so that is the weight. The two blocks of a pair take different units, and share the
// loads of x.
#include <cutlass/arch/reg_reconfig.h>

#include "../estimate.h"
#include "../turned_epilogue.cuh"
#include "../two_four.h"
#include "opsmith/device/launch.h"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::sparse {
namespace {

using device::Major;
using Ring = device::Pipeline<device::kMaxStages>;

constexpr int kDepth = PlacesView::kSide;  // the columns of a stage

struct TwoFourJob {
  TurnedOutput out;
  device::TensorMap values, x;
  PlacesView places;
  device::TileScheduler scheduler;  ///< its m counts units, and its n rows of x
  int stages;
  int k_blocks;
};

/// A stage has x, then the values, then their places.
struct Shape {
  int units;
  int rows;

  OPSMITH_HOST_DEVICE constexpr int values_at() const { return rows * kDepth * 2; }
  OPSMITH_HOST_DEVICE constexpr int places_at() const { return values_at() + units * kDepth; }
  OPSMITH_HOST_DEVICE constexpr int places_bytes() const {
    return units / PlacesView::kSide * PlacesView::kTileBytes;
  }
  OPSMITH_HOST_DEVICE constexpr int stage_bytes() const { return places_at() + places_bytes(); }
};

template <class Visit>
__device__ void for_each_tile(const device::TileScheduler& scheduler, const Visit& visit) {
  const int paired = scheduler.cluster() - 1;
#pragma unroll 1
  for (uint32_t index = blockIdx.x >> paired; index < scheduler.count; index += gridDim.x >> paired)
    visit(scheduler.tile(index, blockIdx.x & paired));
}

__device__ void produce(const TwoFourJob& job, Shape shape, Ring& ring, char* stages) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const bool paired = job.scheduler.cluster() > 1;
  const int own_row = paired ? blockIdx.x % 2 * shape.rows / 2 : 0;
  device::RingPosition position;
  for_each_tile(job.scheduler, [&](const device::Tile& tile) {
    const int unit = tile.m * shape.units;
    const int row = tile.n * shape.rows + own_row;
#pragma unroll 1
    for (int step = 0; step < job.k_blocks; ++step, position.advance(job.stages)) {
      char* stage = stages + position.stage * shape.stage_bytes();
      uint64_t* arrival = ring.arrival_barrier(position);
      ring.wait_until_empty(position);
      ring.expect(position, shape.stage_bytes());
      if (paired) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&job.x, arrival, 0b11, kHint, stage + own_row * kDepth * 2,
                                               step * kDepth, row, 0, 0);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&job.x, arrival, kHint, stage, step * kDepth, row, 0, 0);
      }
      cute::SM90_TMA_LOAD_4D::copy(&job.values, arrival, kHint, stage + shape.values_at(), step * kDepth / 2,
                                   unit, 0, 0);
      cute::SM90_BULK_COPY_G2S::copy(job.places.words + job.places.first_word(unit / PlacesView::kSide, step),
                                     arrival, stage + shape.places_at(), shape.places_bytes());
    }
  });
  // The other block's consumers signal our barriers, which must exist until they have.
#pragma unroll 1
  for (int i = 0; paired && i < job.stages; ++i, position.advance(job.stages))
    ring.wait_until_empty(position);
}

/// Queues sums (+)= values · x over one half of a stage's columns.
template <class T, int kRows, int kHalf, int... kIndex>
__device__ void multiply_half(uint64_t values, uint64_t x, uint32_t places, float* sums, bool accumulate,
                              cute::int_sequence<kIndex...> /*indices*/) {
  using namespace cute;
  constexpr auto kOne = GMMA::ScaleIn::One;
  using Atom =
      decltype(GMMA::ss_op_selector_sparse<T, T, float, cute::Shape<_64, Int<kRows>, _32>, Major::K, Major::K,
                                           kOne, kOne, static_cast<GMMA::SparseSel>(kHalf)>());
  Atom::fma(values + 2 * kHalf, x + 4 * kHalf, sums[kIndex]..., places,
            static_cast<GMMA::ScaleOut>(accumulate));
}

/// The places are in registers, which mustn't change under an instruction. So each stage is waited for, while
/// the other warpgroup has the tensor cores.
template <class T, class Sums>
__device__ void multiply(device::StageReader& reader, const char* places, Sums& sums) {
  using Values = device::StageLayout<Major::K, kDepth>;
  constexpr int kRows = Sums::kColumns;
  constexpr cute::make_int_sequence<kRows / 2> kEach;
  const uint64_t first_values = Values::descriptor(reader.a);
  const uint64_t first_x = device::StageLayout<Major::K>::descriptor(reader.b);
  int block = 0;
#pragma unroll 1
  do {
    const int stage = reader.acquire();
    const uint32_t step = stage * reader.stage_bytes / 16;
    uint32_t words[Sums::kSlices];
#pragma unroll
    for (int slice = 0; slice < Sums::kSlices; ++slice) {
      words[slice] = reinterpret_cast<const uint32_t*>(
          places + stage * reader.stage_bytes)[slice * PlacesView::kWordsInTile + threadIdx.x % 128];
      cute::warpgroup_fence_operand(words[slice]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Sums::kSlices; ++slice) {
      const uint64_t values = first_values + (step + Values::offset(slice, 0));
      multiply_half<T, kRows, 0>(values, first_x + step, words[slice], sums.values[slice], block > 0, kEach);
      multiply_half<T, kRows, 1>(values, first_x + step, words[slice], sums.values[slice], true, kEach);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    reader.pipeline.release_by_thread(stage, reader.cluster > 1);
  } while (++block < reader.k_blocks);
#pragma unroll
  for (int i = 0; i < Sums::kSlices * kRows / 2; ++i)
    cute::warpgroup_fence_operand(sums.values[i / (kRows / 2)][i % (kRows / 2)]);
}

template <class Sums>
__device__ void consume(const TwoFourJob& job, Shape shape, Ring& ring, char* stages, int group) {
  const int own_unit = group * shape.units / 2;
  device::StageReader reader{.pipeline = ring,
                             .a = stages + shape.values_at() + own_unit * kDepth,
                             .b = stages,
                             .stage_bytes = shape.stage_bytes(),
                             .stages = job.stages,
                             .cluster = job.scheduler.cluster(),
                             .k_blocks = job.k_blocks};
  const char* places = stages + shape.places_at() + group * shape.places_bytes() / 2;
  TurnedEpilogue<Sums, 64> epilogue(job.out, stages + job.stages * shape.stage_bytes(), threadIdx.x);
  for_each_tile(job.scheduler, [&](const device::Tile& tile) {
    epilogue.begin(tile.m * shape.units + own_unit, tile.n * shape.rows);
    Sums sums;
    job.out.call.a.dtype == DType::bfloat16 ? multiply<cute::bfloat16_t>(reader, places, sums)
                                            : multiply<cute::half_t>(reader, places, sums);
    epilogue.finish(sums);
  });
  epilogue.drain();
}

template <int kUnits, int kRows>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_two_four(const __grid_constant__ TwoFourJob job) {
  static_assert(PlacesView::kWholeRows % (2 * kUnits) == 0);
  constexpr Shape kShape{kUnits, kRows};
  extern __shared__ __align__(1024) char shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < job.stages)
    ring.initialize(threadIdx.x, device::kConsumerThreads * job.scheduler.cluster());
  if (job.scheduler.cluster() > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  __syncthreads();
  device::await_previous_kernel();
  if (warp >= device::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == device::kConsumerWarps && cute::elect_one_sync())
      produce(job, kShape, ring, shared + device::kStagesOffset);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<device::Accumulators<kUnits / 128, kRows>>(job, kShape, ring, shared + device::kStagesOffset,
                                                       warp / 4);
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
    if (each.shape.units == config["units"] && each.shape.rows == config["rows"]) return each;
  }
  throw Unsupported("it has no tile of ", config["units"], " units by ", config["rows"], " rows");
}

class HopperTwoFour : public TwoFourPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    TurnedOutput::require_suited(problem, gemm);
    const double others = other_seconds(problem, offers.context());
    for (const auto& [shape, kernel] : kCompiled) {
      const int64_t tiles = ceil_div(gemm.n, shape.units) * ceil_div(gemm.m, shape.rows);
      const int64_t stages = ceil_div(tiles, problem.gpu().multiprocessors) * (ceil_div(gemm.k, kDepth) + 2);
      // Shared memory bounds it: the tensor cores read the rows once for every 64 units.
      const double on_chip =
          static_cast<double>(stages) * shape.units * (shape.rows + 32) / estimate::kSparseStageRate;
      const double seconds =
          others + estimate::kLaunchSeconds + std::max(on_chip, estimate::pass(problem.bytes()));
      if (gemm.n > shape.units && gemm.m > 64)
        offers.add({{"units", shape.units}, {"rows", shape.rows}, {"pair", 1}}, seconds);
      offers.add({{"units", shape.units}, {"rows", shape.rows}, {"pair", 0}}, 1.05 * seconds);
    }
  }

  HopperTwoFour(const Problem& problem, Planner& planner)
      : TwoFourPlan(problem, planner), compiled_(compiled_for(planner.config())) {
    constexpr int kBesideStages = device::kStagesOffset + TurnedOutput::kSharedBytes;
    constexpr int kTilesWalkedTogether = 2;
    const Shape shape = compiled_.shape;
    const int cluster = planner.config()["pair"] ? 2 : 1;
    fixed_.scheduler = {cluster == 2 ? device::Pairing::along_m : device::Pairing::none,
                        ceil_div(gemm().n, int64_t{shape.units} * cluster),
                        ceil_div(gemm().m, shape.rows),
                        kTilesWalkedTogether,
                        1,
                        1};
    fixed_.stages = std::min((problem.gpu().shared_memory_per_block - kBesideStages) / shape.stage_bytes(),
                             device::kMaxStages);
    fixed_.k_blocks = static_cast<int>(ceil_div(gemm().k, kDepth));
    const int64_t waves = ceil_div(fixed_.scheduler.count, problem.gpu().multiprocessors / cluster);
    grid_ = {ceil_div(fixed_.scheduler.count, waves) * cluster, device::kHopperThreads,
             kBesideStages + fixed_.stages * shape.stage_bytes(), cluster};
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(compiled_.kernel));
  }

 private:
  void multiply(const Context& context, const GemmCall& call, const PlacesView& places) const override {
    const auto [units, rows] = compiled_.shape;
    const int64_t pitch = call.b.row_stride;
    TwoFourJob job = fixed_;
    job.out = TurnedOutput::of(gemm(), call, 64);
    job.values = device::make_tensor_map(call.b, {call.n, pitch, pitch, {1, 1}, units, kDepth});
    job.x = device::make_tensor_map(
        call.a, {call.m, call.k, gemm().a.leading(), {1, 1}, rows / grid_.cluster, kDepth * 2});
    job.places = places;
    device::launch(context, grid_, compiled_.kernel, job);
  }

  const Compiled& compiled_;
  TwoFourJob fixed_{};
  device::Grid grid_{};
};

const KernelOf<HopperTwoFour> kernel({.name = "cute.hopper_two_four", .operators = "sparse_linear"});

}  // namespace
}  // namespace opsmith::sparse
