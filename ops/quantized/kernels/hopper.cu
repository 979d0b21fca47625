// A layer on a quantised weight, on Hopper. The weight is WGMMA's register operand, which each warp decodes
// from shared memory, so the accumulators hold the output's transpose. While one warpgroup decodes and
// scales, the other has the tensor cores. With many rows, L2 can't feed x to every SM, so two CTAs with
// adjacent features share its loads.
#include "../../common/cost_models.h"
#include "../../common/group_scheduler.cuh"
#include "../../common/pack.h"
#include "../output.cuh"
#include "../strip.cuh"
#include "opsmith/cuda/tensor_map.h"
#include "opsmith/device/each.cuh"
#include "opsmith/device/warp_specialized.cuh"
#include "opsmith/device/wgmma.cuh"

namespace opsmith::quantized {
namespace {

using device::kSwizzleBytes;
using Work = GroupScheduler::Work;

constexpr int kFeatures = device::kConsumerWarps * kStripRows;
constexpr int kStagedRows = 16;  // that a warp transposes at once
constexpr int kStagedPitch = kStripRows + 4;
constexpr int kStagingBytes = device::kConsumerWarps * kStagedRows * kStagedPitch * 4;

/// The tiles that fill whole waves take all of K. Those of the last wave split it, to keep every SM busy.
struct Splitting {
  int cluster;  ///< the CTAs that share a tile, each with its own features
  int whole;    ///< tiles along N
  int splits;
  int steps;  ///< of each split
  int fours;  ///< of features in the split tiles

  Splitting() = default;
  Splitting(const Layer& layer, int rows, int splits, int cluster, int multiprocessors)
      : cluster(cluster), splits(splits) {
    const Gemm& gemm = layer.gemm;
    const int64_t down = ceil_div(gemm.m, rows), across = ceil_div(gemm.n, width());
    const int at_once = multiprocessors / cluster;
    const int64_t in_waves = layer.has_offsets ? 0 : down * across / at_once * at_once / down;
    whole = static_cast<int>(splits == 1 ? across : in_waves);
    steps = static_cast<int>(ceil_div(gemm.k, kStepK * splits));
    fours = static_cast<int>(ceil_div(std::max<int64_t>(gemm.n - int64_t{whole} * width(), 0), 4));
  }
  OPSMITH_HOST_DEVICE int width() const { return cluster * kFeatures; }
  int parts() const { return static_cast<int>(ceil_div(fours, width() / 4)) * splits; }
  int64_t partial_bytes(int64_t rows) const { return splits * rows * fours * 16; }
};

/// A stage holds two boxes of x, and then the weight. The tiles along N count the splits too.
struct Job {
  device::TensorMap x, values;
  LayerCall call;
  device::RowStore<4> store;
  GroupScheduler scheduler;
  Splitting splitting;
  int stages;
  int strip_bytes;
  int loaded_bytes;  ///< for each stage
  int chunks;        ///< as in Layer
  int prefetched;    ///< steps
  Four* partials;    ///< [split][row][four]
};

/// Issues sums (+)= a · x over 16 columns.
template <class T, int kRows, int... kIndex>
__device__ void multiply(const uint32_t (&a)[4], uint64_t x, float* sums, bool accumulate,
                         cute::int_sequence<kIndex...> /*indices*/) {
  using namespace cute;
  using Element = std::conditional_t<std::is_same_v<T, __half>, half_t, bfloat16_t>;
  using Atom = decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<kRows>, _16>>());
  Atom::fma(a[0], a[1], a[2], a[3], x, sums[kIndex]..., static_cast<GMMA::ScaleOut>(accumulate));
}

template <class T, int kRows>
struct QuantizedGemm {
  using Acc = device::Accumulators<1, kRows>;
  static constexpr device::Roles kRoles{.elect_one = true, .loader_calls_pdl_wait = true};
  static constexpr int kBoxBytes = kRows * kSwizzleBytes;

  const Job& job;
  char* shared;

  __device__ device::Pipeline& pipeline() const { return *reinterpret_cast<device::Pipeline*>(shared); }
  __device__ int stage_bytes() const { return 2 * kBoxBytes + device::kConsumerWarps * job.strip_bytes; }
  __device__ char* stage(int index) const { return shared + device::kHeaderBytes + index * stage_bytes(); }
  __device__ int cluster_size() const { return kRows < 64 ? 1 : job.splitting.cluster; }
  __device__ GroupScheduler::Tiles scheduler(int /*consumer*/) const {
    return {job.scheduler.tiling, job.scheduler.table_in(shared), cluster_size()};
  }
  __device__ void initialize() const {
    pipeline().initialize(job.stages,
                          device::kConsumerThreads + (cluster_size() - 1) * device::kConsumerWarps);
    if (threadIdx.x / 32 == 2) job.scheduler.fill_table(shared);
    if (threadIdx.x == 32) device::prefetch_tensor_map(job.x), device::prefetch_tensor_map(job.values);
  }

  struct Place {
    int row, feature, first_step, steps;
    int split;  ///< negative for a whole tile
  };
  __device__ Place place_of(const Work& work) const {
    const Splitting& by = job.splitting;
    const int row = work.begin + work.m * kRows;
    const int steps =
        job.call.offsets.is_rest(work.group) ? 0 : (job.call.weight.columns + kStepK - 1) / kStepK;
    const int tile = work.n >> (cluster_size() - 1), own = (work.n & (cluster_size() - 1)) * kFeatures;
    if (tile < by.whole) return {row, tile * by.width() + own, 0, steps, -1};
    const int split = (tile - by.whole) % by.splits;
    return {row, (by.whole + (tile - by.whole) / by.splits) * by.width() + own, split * by.steps,
            max(min(steps - split * by.steps, by.steps), 0), split};
  }
  /// TMA is slower to fill a row beyond the edge with zeros than to load one, so the last tile starts early.
  __device__ int first_loaded(int row) const {
    return max(min(row, static_cast<int>(job.call.gemm.m) - kRows), 0);
  }

  struct Loader {
    const QuantizedGemm& gemm;
    int warp;
    const Job& job = gemm.job;
    device::PipelineState state;

    __device__ void load(const Work& work) {
      const Place at = gemm.place_of(work);
      // A step of either packing is 128 elements: bytes in a row, or words in a tile of 8 rows.
      const int feature = job.call.weight.format == Format::int4 ? at.feature / kPackedRows : at.feature;
      const int group = job.call.weight.values.batch_strides.inner ? work.group : 0;
      const int row = gemm.first_loaded(at.row);
      if (work.is_first) {
#pragma unroll 1
        for (int i = 0; i < min(job.prefetched, at.steps); ++i)
          cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&job.values, (at.first_step + i) * kStepK, feature, 0, 0);
        device::pdl_wait();
      }
#pragma unroll 1
      for (int k = at.first_step * kStepK; k < (at.first_step + at.steps) * kStepK;
           k += kStepK, state.advance(job.stages)) {
        char* stage = gemm.stage(state.stage);
        uint64_t* barrier = gemm.pipeline().full_barrier(state);
        gemm.pipeline().producer_acquire(state);
        gemm.pipeline().producer_expect_bytes(state, job.loaded_bytes);
        device::tma_load(job.values, barrier, stage + 2 * kBoxBytes, k, feature, group);
        if (gemm.cluster_size() > 1) {
          const int box = blockIdx.x % 2;
          device::tma_load_multicast(job.x, barrier, stage + box * kBoxBytes, k + box * kStepK / 2, row);
        } else {
          device::tma_load(job.x, barrier, stage, k, row);
          device::tma_load(job.x, barrier, stage + kBoxBytes, k + kStepK / 2, row);
        }
      }
    }
    __device__ void drain() const {
      if (gemm.cluster_size() > 1) gemm.pipeline().producer_tail(state, job.stages);
    }
  };

  struct Mainloop {
    const QuantizedGemm& gemm;
    int warp;
    const Job& job = gemm.job;
    device::PipelineState state;

    __device__ __forceinline__ void run(const Work& work, Acc& acc) {
      acc = {};
      const Place at = gemm.place_of(work);
      if (at.steps == 0) return;
      ScaleReader<T, false> reader(job.call.weight, work.group, at.feature + warp * kStripRows,
                                   at.first_step * kStepK, job.chunks * kChunkK);
      reader.fetch();
      reader.advance();
      if (job.call.weight.format == Format::int8) return loop<Format::int8, 4>(reader, at.steps, acc);
      if (job.call.weight.format == Format::e4m3) return loop<Format::e4m3, 4>(reader, at.steps, acc);
      if (job.chunks == 1) return loop<Format::int4, 1>(reader, at.steps, acc);
      if (job.chunks == 2) return loop<Format::int4, 2>(reader, at.steps, acc);
      loop<Format::int4, 4>(reader, at.steps, acc);
    }

    /// Each thread releases its own CTA's stage. The other CTA's multicast overwrites only x, which only
    /// WGMMA reads, so one arrival for each warp is enough there.
    __device__ __forceinline__ void release() const {
      gemm.pipeline().consumer_release_thread(state.stage);
      if (gemm.cluster_size() > 1)
        gemm.pipeline().empty[state.stage].arrive(blockIdx.x % 2 ^ 1, threadIdx.x % 32 == 0);
    }

    /// A piece is the `kChunks` chunks that share a scale.
    template <Format kFormat, int kChunks>
    __device__ __forceinline__ void loop(ScaleReader<T, false>& reader, int steps, Acc& acc) {
      using XLayout = device::StageLayout<device::Major::K>;
      const uint64_t first_x = XLayout::descriptor(gemm.stage(0));
      const char* const first_codes = gemm.stage(0) + 2 * kBoxBytes + warp * job.strip_bytes;
      float partial[kRows / 2] = {};
      const auto fence = [&] {
#pragma unroll
        for (float& value : partial) cute::warpgroup_fence_operand(value);
      };
      PieceScales scales = reader.scales();
#pragma unroll 1
      for (; steps > 0; --steps, state.advance(job.stages)) {
        const int offset = state.stage * gemm.stage_bytes();
        gemm.pipeline().consumer_wait(state);
        const Strip<T, kFormat> codes(first_codes + offset);
#pragma unroll
        for (int first = 0; first < kStepK / kChunkK; first += kChunks) {
          uint32_t a[kChunks][2][4];
          fence();
          // Each chunk is decoded while the one before it is multiplied.
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk) {
            codes.decode(first + chunk, scales.zeros, a[chunk]);
#pragma unroll
            for (int i = 0; i < 8; ++i) cute::warpgroup_fence_operand(a[chunk][i / 4][i % 4]);
            cute::warpgroup_arrive();
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              const int step = 2 * (first + chunk) + i;
              const uint64_t x =
                  first_x + (offset / 16 + step / 4 * kBoxBytes / 16 + XLayout::offset(0, step % 4));
              multiply<T, kRows>(a[chunk][i], x, partial, chunk + i > 0,
                                 cute::make_int_sequence<kRows / 2>{});
            }
          }
          cute::warpgroup_commit_batch();
          const PieceScales own = scales;
          reader.advance();
          scales = reader.scales();
          cute::warpgroup_wait<0>();
          fence();
          if (first + kChunks == kStepK / kChunkK) release();
#pragma unroll
          for (int i = 0; i < kRows / 2; ++i)
            acc.values[0][i] = fmaf(own.scales[i / 2 % 2], partial[i], acc.values[0][i]);
        }
      }
    }
  };

  struct Epilogue {
    const QuantizedGemm& gemm;
    int warp;
    const Job& job = gemm.job;
    const Work* work = nullptr;

    __device__ Epilogue& begin(const Work& next) { return work = &next, *this; }

    /// Transposes 16 rows at a time through shared memory. Registers can't be indexed at run time, so each
    /// round takes the first accumulators and then shifts the others down.
    __device__ __forceinline__ void finish(Acc& acc) const {
      auto* staged = reinterpret_cast<float (*)[kStagedPitch]>(gemm.stage(job.stages)) + warp * kStagedRows;
      const Place at = gemm.place_of(*work);
      const int lane = threadIdx.x % 32;
      const int feature = at.feature + warp * kStripRows + lane % 4 * 4;
      const int end = min(work->end, at.row + kRows);
      float* sums = acc.values[0];
#pragma unroll 1
      for (int top = gemm.first_loaded(at.row); top < end; top += kStagedRows) {
#pragma unroll
        for (int i = 0; i < kStagedRows / 2; ++i)
          staged[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums[i];
        __syncwarp();
#pragma unroll
        for (int i = 0; i + kStagedRows / 2 < kRows / 2; ++i) sums[i] = sums[i + kStagedRows / 2];
#pragma unroll
        for (int down = 0; down < kStagedRows; down += 8) {
          const int row = top + down + lane / 4;
          const Four four = reinterpret_cast<const Four&>(staged[down + lane / 4][lane % 4 * 4]);
          if (row < at.row || row >= end || feature >= job.call.gemm.n) continue;
          if (at.split < 0) {
            store_four(job.call, job.store, {}, row, feature, four);
          } else {
            job.partials[(at.split * job.call.gemm.m + row) * job.splitting.fours +
                         (feature - job.splitting.whole * job.splitting.width()) / 4] = four;
          }
        }
        __syncwarp();
      }
    }
    __device__ void drain() const {}
  };
};

template <class T, int kRows>
__global__ __launch_bounds__(device::kHopperThreads,
                             1) void hopper_quantized(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  device::run_warp_specialized(QuantizedGemm<T, kRows>{job, shared});
}

/// Adds the splits in a fixed order.
__global__ __launch_bounds__(device::kEachThreads) void add_splits(const __grid_constant__ Job job) {
  const int64_t index = int64_t{blockIdx.x} * device::kEachThreads + threadIdx.x;
  const Splitting& by = job.splitting;
  const int64_t count = job.call.gemm.m * by.fours;
  device::pdl_wait();
  if (index >= count) return;
  Four total{};
#pragma unroll 4
  for (int split = 0; split < by.splits; ++split) {
    const Four part = job.partials[split * count + index];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] += part.values[i];
  }
  store_four(job.call, job.store, {}, static_cast<int>(index / by.fours),
             by.whole * by.width() + static_cast<int>(index % by.fours) * 4, total);
}

constexpr Packing::Rule kRule{Packing::Need::rows};

Cost cost_of(const Problem& problem, const Layer& layer, int rows, const Splitting& by) {
  const Gemm& gemm = layer.gemm;
  const int splits = by.splits;
  const auto waves_of = [&](int across) {
    return std::ceil(layer.likely_tiles(rows) * across * by.cluster / problem.gpu().multiprocessors);
  };
  const double waves = waves_of(by.whole) + waves_of(by.parts());
  const double steps =
      waves_of(by.whole) * static_cast<double>(ceil_div(gemm.k, kStepK)) + waves_of(by.parts()) * by.steps;
  const double decoding = layer.format == Format::int4 ? 350 : 700;
  static const CostModels kModels("quantized_hopper",
                                  {{"int4", "bytes"}, {"rows16", "rows64", "rows128"}, {"whole", "split"}});
  Cost cost{.model = kModels({layer.format != Format::int4, (rows + 32) / 64, splits > 1}),
            .trips = 3.0 + layer.has_offsets + 2 * (splits > 1),
            .serial_clocks = waves * (700 + rows * (gemm.bare() || splits > 1 ? 12 : 50)),
            .bytes = problem.bytes(),
            .cached_bytes = steps * (2.0 * kStepK * rows / by.cluster + kFeatures * layer.row_bytes()) / 1.5,
            .math_clocks = steps * 8 * rows,
            .latency_clocks = steps * (std::max(decoding, 4.0 * rows) + 4.0 / layer.chunks * (100 + rows))};
  return cost.add_pass(static_cast<double>(by.partial_bytes(gemm.m)))
      .add_pass(Packing(gemm.a, {}, kRule).traffic());
}

class HopperLayer : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Layer layer(problem);
    const Gemm& gemm = layer.gemm;
    require(problem.gpu().hopper, "it needs a Hopper GPU");
    layer.require_tensor_cores(problem);
    require(gemm.batch.size() == 0, "the batch dimensions ", gemm.batch, " don't fold into the rows");
    require(!problem.has("shifts"), "it takes no shifts");
    require(layer.format == Format::int4 || layer.chunks == 4,
            "a block of bytes isn't a multiple of 128 columns");
    require(layer.groups <= GroupScheduler::kMostGroups && (!layer.has_offsets || layer.groups > 0),
            "it takes 1 to ", GroupScheduler::kMostGroups, " groups, not ", layer.groups);
    const int64_t steps = ceil_div(gemm.k, kStepK);
    const int processors = problem.gpu().multiprocessors;
    for (const auto [rows, cluster] : {int2{128, 2}, {96, 2}, {64, 2}, {128, 1}, {96, 1}, {64, 1}, {16, 1}}) {
      const double tiles = layer.likely_tiles(rows) * static_cast<double>(ceil_div(gemm.n, kFeatures));
      if (gemm.m <= (rows > 64    ? rows - 32
                     : rows == 64 ? 16
                                  : 0) ||
          tiles > (1 << 26) || processors < cluster)
        continue;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const Splitting by(layer, rows, splits, cluster, processors);
        const bool fills =
            by.parts() > 0 && layer.likely_tiles(rows) * by.parts() * cluster <= 3 * processors;
        const bool divides = (splits - 1) * by.steps < steps && steps >= 2 * splits;
        if (splits == 1 || (fills && divides && by.partial_bytes(gemm.m) <= (32 << 20)))
          offers.add({{"rows", rows}, {"splits", splits}, {"cluster", cluster}},
                     cost_of(problem, layer, rows, by));
      }
    }
  }

  HopperLayer(const Problem& problem, Planner& planner) : layer_(problem), x_(layer_.gemm.a, {}, kRule) {
    const Gemm& gemm = layer_.gemm;
    const auto rows = static_cast<int>(planner.config()["rows"]);
    const Splitting by(layer_, rows, static_cast<int>(planner.config()["splits"]),
                       static_cast<int>(planner.config()["cluster"]), problem.gpu().multiprocessors);
    kernel_ = visit_half(gemm.a.dtype, [&]<class T>(T) {
      return rows == 128  ? hopper_quantized<T, 128>
             : rows == 96 ? hopper_quantized<T, 96>
             : rows == 64 ? hopper_quantized<T, 64>
                          : hopper_quantized<T, 16>;
    });
    // A short x gets a short box, so that no row lies beyond its edge.
    box_rows_ = static_cast<int>(std::min<int64_t>(rows, gemm.m));
    const int weight_bytes = kFeatures * layer_.row_bytes();
    const int stage_bytes = 2 * rows * kSwizzleBytes + weight_bytes;
    fixed_.store = device::row_store_for<4>(gemm);
    fixed_.scheduler.tiling = {layer_.tiled_groups(), rows, 0, by.whole + by.parts()};
    fixed_.splitting = by;
    const int beside = device::kHeaderBytes + kStagingBytes;
    fixed_.stages = std::min(
        (problem.gpu().shared_memory_per_block - beside - fixed_.scheduler.table_bytes()) / stage_bytes,
        device::kMaxStages);
    fixed_.scheduler.table = beside + fixed_.stages * stage_bytes;
    fixed_.strip_bytes = kStripRows * layer_.row_bytes();
    fixed_.loaded_bytes = 2 * box_rows_ * kSwizzleBytes + weight_bytes;
    fixed_.chunks = layer_.chunks;
    fixed_.prefetched = layer_.has_offsets ? 0 : (32 << 10) / weight_bytes;

    const int64_t tiles = fixed_.scheduler.tiling.most_tiles(gemm.m);
    const int at_once = problem.gpu().multiprocessors / by.cluster;
    const int64_t clusters = layer_.has_offsets || by.splits > 1 ? std::min<int64_t>(tiles, at_once)
                                                                 : ceil_div(tiles, ceil_div(tiles, at_once));
    grid_ = {clusters * by.cluster, device::kHopperThreads,
             fixed_.scheduler.table + fixed_.scheduler.table_bytes(), by.cluster};
    partials_ = planner.reserve(by.partial_bytes(gemm.m));
    gemm.explain(planner);
    x_.reserve(planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    Job job = fixed_;
    job.call = layer_.bind(call);
    job.scheduler.offsets = job.call.offsets;
    job.partials = context.scratch<Four>(partials_);
    GemmCall& gemm = job.call.gemm;
    x_.run(context, gemm.a);
    job.x = device::make_tensor_map(
        gemm.a, {gemm.m, gemm.k, x_.matrix().leading(), {1, 1}, box_rows_, kSwizzleBytes});
    const MatrixView& values = job.call.weight.values;
    const BatchIndex groups{1, layer_.groups};
    job.values = device::make_tensor_map(
        values,
        layer_.format == Format::int4
            ? device::TensorMapShape{ceil_div(gemm.n, kPackedRows), round_up(gemm.k, kStepK),
                                     values.row_stride, groups, kFeatures / kPackedRows, 4 * kPackedWords}
            : device::TensorMapShape{gemm.n, gemm.k, values.row_stride, groups, kFeatures, kSwizzleBytes});
    device::launch(context, grid_, kernel_, job);
    if (job.splitting.fours > 0)
      device::launch(context,
                     {ceil_div(gemm.m * job.splitting.fours, device::kEachThreads), device::kEachThreads},
                     add_splits, job);
  }

 private:
  Layer layer_;
  Packing x_;
  void (*kernel_)(Job);
  int box_rows_;
  Job fixed_{};
  device::Grid grid_{};
  Scratch partials_;
};

const KernelOf<HopperLayer> kernel({.name = "cute.hopper", .operators = "_quantized_linear"});

}  // namespace
}  // namespace opsmith::quantized
