// A layer on a quantised weight, with cp.async and mma.sync. It is the fastest for a few rows, where the
// weight's bytes are all that counts. Each warp streams 32 features over its own run of K, and the block adds
// the runs in a fixed order.
#include <cute/arch/copy_sm75.hpp>

#include "../../common/cost_models.h"
#include "../../common/group_scheduler.cuh"
#include "../../common/pack.h"
#include "../../common/registers.cuh"
#include "../output.cuh"
#include "../strip.cuh"
#include "opsmith/cuda/launch.h"
#include "opsmith/device/cp_async.cuh"

namespace opsmith::quantized {
namespace {

constexpr int kStrips = 2;
constexpr int kFeatures = kStrips * kStripRows;  // of a warp
constexpr int kMostWarps = 8;
constexpr int kRowBytes = 2 * kStepK;  // of x in a stage
constexpr int kSumsPitch = kFeatures + 4;
/// This much of the weight is prefetched to L2 before `pdl_wait`.
constexpr int64_t kPrefetchedBytes = 8 << 20;

/// A stage has each warp's weights, and then the rows of x for each split.
struct Tiling {
  int across;  ///< warps with different features
  int splits;  ///< warps with different runs of K
  int stages;
  int rows;          ///< of x that a stage has room for
  int steps;         ///< of each split
  int weight_bytes;  ///< of a warp in a stage
  int prefetched;    ///< steps
  GroupTiling groups;
  int tiles;  ///< for each matrix of a batch

  OPSMITH_HOST_DEVICE int warps() const { return across * splits; }
  OPSMITH_HOST_DEVICE int stage_bytes() const { return warps() * weight_bytes + splits * rows * kRowBytes; }
  int shared_bytes() const {
    return std::max(stages * stage_bytes(), warps() * groups.tile_m * kSumsPitch * 4);
  }
};

/// One warp's copies into the stages.
class Loader {
 public:
  __device__ Loader(const LayerCall& call, const Tiling& t, const GroupTile& tile, int warp)
      : weight_(call.weight),
        first_step_(warp / t.across * t.steps),
        feature_((tile.n * t.across + warp % t.across) * kFeatures) {
    const bool is_packed = weight_.format == Format::int4;
    const int size = is_packed ? 4 : 1;
    pitch_ = weight_.values.row_stride * size;
    values_ = static_cast<const char*>(weight_.values.data) + weight_.values.offset({0, tile.group}) * size +
              (is_packed ? feature_ / kPackedRows : feature_) * pitch_;
    steps_ = call.offsets.is_rest(tile.group)
                 ? 0
                 : min((weight_.columns + kStepK - 1) / kStepK - first_step_, t.steps);
  }

  __device__ int steps() const { return steps_; }
  __device__ int feature() const { return feature_; }
  __device__ int first_k() const { return first_step_ * kStepK; }

  __device__ void prefetch(int count) const {
    const int lane = threadIdx.x % 32;
    const bool is_packed = weight_.format == Format::int4;
    if (feature_ + (is_packed ? lane / 8 * kPackedRows : lane) >= weight_.rows) return;
    const int step_bytes = is_packed ? 4 * kPackedWords : kStepK;
    const char* start = values_ + (is_packed ? lane / 8 : lane) * pitch_ + int64_t{first_step_} * step_bytes;
    for (int at = is_packed ? lane % 8 * 128 : 0; at < min(count, steps_) * step_bytes;
         at += is_packed ? 1024 : 128)
      device::prefetch_to_l2(start + at);
  }

  /// What lies past the last feature is left as it is, since its sums are never stored.
  __device__ void fetch_weights(int step, char* to) const {
    const int lane = threadIdx.x % 32;
    const int left = weight_.rows - feature_;
    if (weight_.format == Format::int4) {
      const char* from = values_ + (int64_t{first_step_ + step} * 32 + lane) * 16;
#pragma unroll
      for (int i = 0; i < kFeatures / kPackedRows; ++i) {
        if (i * kPackedRows < left) device::cp_async(to + (i * 32 + lane) * 16, from + i * pitch_);
      }
      return;
    }
    const int k = (first_step_ + step) * kStepK + lane % 8 * 16;
    const bool inside = k < weight_.columns;
    const char* from = values_ + lane / 8 * pitch_ + (inside ? k : 0);
#pragma unroll
    for (int i = 0; i < kFeatures; i += 4) {
      const int row = i + lane / 8;
      if (row < left)
        device::cp_async_zfill(to + row * kStepK + (lane % 8 ^ row % 8) * 16, from + i * pitch_,
                               inside ? 16 : 0);
    }
  }

  /// The `threads` of a split share this copy.
  __device__ void fetch_x(int step, const char* x, int64_t pitch, int rows, int thread, int threads,
                          char* to) const {
    const int k = (first_step_ + step) * kStepK + thread % 16 * 8;
    const int bytes = 2 * min(max(weight_.columns - k, 0), 8);
    const char* from = x + thread / 16 * pitch + (bytes > 0 ? 2 * k : 0);
#pragma unroll 2
    for (int row = thread / 16; row < rows; row += threads / 16, from += threads / 16 * pitch)
      device::cp_async_zfill<false>(to + row * kRowBytes + (thread % 16 ^ row % 8) * 16, from,
                                    bytes);
  }

 private:
  const Weight& weight_;
  int first_step_, feature_, steps_;
  int64_t pitch_;
  const char* values_;
};

/// A warp's sums: 32 features by `kGroups` groups of 8 rows. `kChunks` chunks of K share a scale.
template <class T, int kGroups, int kChunks, bool kShifts>
class Sums {
 public:
  __device__ Sums(const Weight& weight, int group, int feature, int k)
      : readers_{{weight, group, feature, k, kChunks * kChunkK},
                 {weight, group, feature + kStripRows, k, kChunks * kChunkK}} {}

  __device__ void add_step(Format format, const char* weights, const char* x, int rows) {
#pragma unroll
    for (int first = 0; first < kStepK / kChunkK; first += kChunks) {
      PieceScales scales[kStrips];
      uint32_t a[kStrips][2 * kChunks][4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) scales[strip] = readers_[strip].next();
      const auto decode = [&]<Format kFormat>() {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const Strip<T, kFormat> codes(weights + strip * kStripRows * (kFormat == Format::int4 ? 64 : 128));
#pragma unroll
          for (int i = 0; i < kChunks; ++i) codes.decode(first + i, scales[strip].zeros, a[strip] + 2 * i);
        }
      };
      if (format == Format::int4) {
        decode.template operator()<Format::int4>();
      } else if constexpr (!kShifts) {
        format == Format::int8 ? decode.template operator()<Format::int8>()
                               : decode.template operator()<Format::e4m3>();
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        add_piece(a, scales, x, min(8 * group + static_cast<int>(threadIdx.x % 8), rows - 1), first, group);
    }
  }

  /// Transposes the sums into rows of features.
  __device__ void stage(float (*to)[kSumsPitch]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kStrips * kGroups * 4; ++i) {
      const int strip = i / 4 / kGroups;
      const int group = i / 4 % kGroups;
      to[8 * group + lane % 4 * 2 + i % 2][kStripRows * strip + lane / 4 + i / 2 % 2 * 8] =
          sums_[strip][group][i % 4];
    }
  }

 private:
  __device__ void add_piece(const uint32_t (&a)[kStrips][2 * kChunks][4],
                            const PieceScales (&scales)[kStrips], const char* x, int row, int first,
                            int group) {
    float partial[kStrips][4] = {};
    float x_sums[4] = {};  // which a shift multiplies
    const uint32_t one = device::pack<T>(1, 1);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      uint32_t b[4];
      const int vector = 4 * (first + i) + threadIdx.x % 32 / 8;
      cute::SM75_U32x4_LDSM_N::copy(
          *reinterpret_cast<const cute::uint128_t*>(x + row * kRowBytes + (vector ^ row % 8) * 16), b[0],
          b[1], b[2], b[3]);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          device::mma_sync<T>(partial[strip], a[strip][2 * i + step], b[2 * step], b[2 * step + 1]);
        if constexpr (kShifts)
          device::mma_sync<T>(x_sums, {one, one, one, one}, b[2 * step], b[2 * step + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kStrips * 4; ++i) {
      const int strip = i / 4;
      float& sum = sums_[strip][group][i % 4];
      sum = fmaf(scales[strip].scales[i / 2 % 2], partial[strip][i % 4], sum);
      if constexpr (kShifts) sum = fmaf(readers_[strip].shift(i / 2 % 2), x_sums[i % 4], sum);
    }
  }

  ScaleReader<T, kShifts> readers_[kStrips];
  float sums_[kStrips][kGroups][4] = {};
};

template <class T, int kGroups, int kChunks, bool kShifts>
__global__ __launch_bounds__(32 * kMostWarps, kGroups > 2 || kShifts ? 1 : 2) void ampere_quantized(
    const __grid_constant__ LayerCall call, const __grid_constant__ Tiling t,
    const device::RowStore<4> store) {
  char* shared = dynamic_shared_memory();
  const int warp = warp_index();
  const GroupScheduler scheduler{call.offsets, t.groups};
  const BatchIndex batch = call.gemm.batch(blockIdx.x / t.tiles);
  const int index = blockIdx.x % t.tiles;
  if (t.prefetched > 0) Loader(call, t, scheduler.only_group(index), warp).prefetch(t.prefetched);
  device::pdl_wait();
  GroupTile tile;
  if (!scheduler.find(index, tile)) return;

  const Loader loader(call, t, tile, warp);
  const int first_row = tile.begin + tile.m * 8 * kGroups;
  const int rows = min(tile.end - first_row, 8 * kGroups);
  const auto* x = reinterpret_cast<const char*>(call.gemm.a.at<T>(batch, first_row));
  char* const own_weights = shared + warp * t.weight_bytes;
  char* const own_x = shared + t.warps() * t.weight_bytes + warp / t.across * t.rows * kRowBytes;
  const int stage_bytes = t.stage_bytes();
  const auto fetch = [&](int step, int offset) {
    if (step < loader.steps()) {
      loader.fetch_weights(step, own_weights + offset);
      loader.fetch_x(step, x, 2 * call.gemm.a.row_stride, rows, threadIdx.x & (32 * t.across - 1),
                     32 * t.across, own_x + offset);
    }
    cute::cp_async_fence();
  };
#pragma unroll 1
  for (int step = 0; step < t.stages - 1; ++step) fetch(step, step * stage_bytes);
  // The rows past the last end have no scales to read, so they read the first group's.
  Sums<T, kGroups, kChunks, kShifts> sums(call.weight, call.offsets.is_rest(tile.group) ? 0 : tile.group,
                                          loader.feature(), loader.first_k());

  int free = (t.stages - 1) * stage_bytes;
#pragma unroll 1
  for (int step = 0; step < t.steps; ++step) {
    t.stages == 4   ? cute::cp_async_wait<2>()
    : t.stages == 3 ? cute::cp_async_wait<1>()
                    : cute::cp_async_wait<0>();
    t.across > 1 ? __syncthreads() : __syncwarp();
    fetch(step + t.stages - 1, free);
    free = free + stage_bytes == t.stages * stage_bytes ? 0 : free + stage_bytes;
    if (step < loader.steps()) sums.add_step(call.weight.format, own_weights + free, own_x + free, rows);
  }

  __syncthreads();
  auto* staged = reinterpret_cast<float (*)[8 * kGroups][kSumsPitch]>(shared);
  sums.stage(staged[warp]);
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * t.across * kFeatures / 4; i += blockDim.x) {
    const int feature = i % (kFeatures / 4) * 4;
    const int owner = i / (kFeatures / 4) & (t.across - 1);
    const int row = i / (kFeatures / 4) / t.across;
    Four total{};
    for (int from = owner; from < t.warps(); from += t.across) {
      const Four part = reinterpret_cast<const Four&>(staged[from][row][feature]);
#pragma unroll
      for (int e = 0; e < 4; ++e) total.values[e] += part.values[e];
    }
    store_four(call, store, batch, first_row + row, (tile.n * t.across + owner) * kFeatures + feature, total);
  }
}

using Function = void (*)(LayerCall, Tiling, device::RowStore<4>);

template <class T, bool kShifts>
Function function_for(int rows, bool is_fine) {
  if (rows == 32) return is_fine ? ampere_quantized<T, 4, 1, kShifts> : ampere_quantized<T, 4, 4, kShifts>;
  if (rows == 16) return is_fine ? ampere_quantized<T, 2, 1, kShifts> : ampere_quantized<T, 2, 4, kShifts>;
  return is_fine ? ampere_quantized<T, 1, 1, kShifts> : ampere_quantized<T, 1, 4, kShifts>;
}

Tiling tiling_of(const Layer& layer, int rows, int across, int splits, int stages) {
  const Gemm& gemm = layer.gemm;
  const GroupTiling groups{layer.tiled_groups(), rows, 0,
                           static_cast<int>(ceil_div(gemm.n, across * kFeatures))};
  const int64_t step_bytes = gemm.n * splits * layer.row_bytes();
  return {.across = across,
          .splits = splits,
          .stages = stages,
          .rows = static_cast<int>(std::min<int64_t>(rows, gemm.m)),
          .steps = static_cast<int>(ceil_div(gemm.k, kStepK * splits)),
          .weight_bytes = kFeatures * layer.row_bytes(),
          .prefetched = layer.has_offsets || gemm.m > 64
                            ? 0
                            : static_cast<int>(std::min<int64_t>(ceil_div(kPrefetchedBytes, step_bytes), 64)),
          .groups = groups,
          .tiles = static_cast<int>(std::min<int64_t>(groups.most_tiles(gemm.m), INT32_MAX))};
}

Cost cost_of(const Problem& problem, const Layer& layer, const Tiling& t) {
  const Gpu& gpu = problem.gpu();
  const double blocks = layer.likely_tiles(t.groups.tile_m) * t.groups.tiles_n;
  const double on_sm = std::ceil(blocks / gpu.multiprocessors);
  const int groups = t.groups.tile_m / 8;
  const int resident = std::min((gpu.shared_memory_per_block + 1024) / (t.shared_bytes() + 1024),
                                (groups > 2 ? 8 : 16) / t.warps());
  const double pieces = layer.chunks == 4 ? 1 : 4;
  const double instructions = (layer.format == Format::int4 ? 260 : 420) + 30 * groups +
                              pieces * (30 + 8 * groups) + 3.0 * t.rows / t.across;
  static const CostModels kModels("quantized_ampere",
                                  {{"int4", "bytes"}, {"rows8", "rows16", "rows32"}, {"alone", "sharing"}});
  return {.model = kModels({layer.format != Format::int4, groups / 2, resident > on_sm}),
          .trips = 2.0 + layer.has_offsets + std::ceil(on_sm / resident),
          .serial_clocks = std::ceil(on_sm / resident) * (instructions * 2 + 20.0 * t.splits * groups),
          .bytes = problem.bytes(),
          .cached_bytes = on_sm * t.steps * t.stage_bytes(),
          .math_clocks = on_sm * t.steps * t.warps() * groups * 32,
          .issue_clocks = on_sm * t.steps * t.warps() * instructions / 4,
          .latency_clocks =
              std::ceil(on_sm / resident) * t.steps * std::max(2 * instructions, 1400.0 / (t.stages - 1))};
}

constexpr Packing::Rule kRule{.need = Packing::Need::rows, .whole_chunks = true};

class AmpereLayer : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Layer layer(problem);
    const Gemm& gemm = layer.gemm;
    layer.require_tensor_cores(problem);
    require(gemm.batch.size() <= 2, "the batch dimensions ", gemm.batch, " don't merge into two");
    require(!layer.has_offsets || layer.groups > 0, "there is no group");
    require(!problem.has("shifts") || (layer.format == Format::int4 && gemm.a.dtype == DType::bfloat16),
            "it takes shifts only for int4 under bfloat16");
    const double packing = Packing(gemm.a, gemm.batch, kRule).traffic();
    for (const int rows : {8, 16, 32}) {
      if (rows > 8 && rows >= 2 * gemm.m) continue;
      for (const auto [across, splits] : {int2{1, 8}, {2, 4}, {4, 2}, {8, 1}, {1, 4}, {2, 2}, {4, 1}}) {
        for (const int stages : {4, 3, 2}) {
          const Tiling t = tiling_of(layer, rows, across, splits, stages);
          if (t.shared_bytes() > problem.gpu().shared_memory_per_block ||
              t.tiles * gemm.batches() >= (1 << 30))
            continue;
          if ((stages > 2 && stages > t.steps + 1) ||
              (splits > 1 && (splits - 1) * t.steps * kStepK >= 2 * gemm.k))
            continue;
          offers.add({{"rows", rows}, {"across", across}, {"splits", splits}, {"stages", stages}},
                     cost_of(problem, layer, t).add_pass(packing));
        }
      }
    }
  }

  AmpereLayer(const Problem& problem, Planner& planner)
      : layer_(problem),
        x_(layer_.gemm.a, layer_.gemm.batch, kRule),
        store_(device::row_store_for<4>(layer_.gemm)) {
    const auto setting = [&](const char* name) { return static_cast<int>(planner.config()[name]); };
    tiling_ = tiling_of(layer_, setting("rows"), setting("across"), setting("splits"), setting("stages"));
    const int rows = setting("rows");
    const bool is_fine = layer_.chunks < 4;
    kernel_ = problem.has("shifts") ? function_for<__nv_bfloat16, true>(rows, is_fine)
                                    : visit_half(layer_.gemm.a.dtype, [&]<class T>(T) {
                                        return function_for<T, false>(rows, is_fine);
                                      });
    layer_.gemm.explain(planner);
    x_.reserve(planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    LayerCall bound = layer_.bind(call);
    x_.run(context, bound.gemm.a);
    device::launch(context,
                   {tiling_.tiles * layer_.gemm.batches(), 32 * tiling_.warps(), tiling_.shared_bytes()},
                   kernel_, bound, tiling_, store_);
  }

 private:
  Layer layer_;
  Packing x_;
  device::RowStore<4> store_;
  Tiling tiling_{};
  Function kernel_;
};

const KernelOf<AmpereLayer> kernel({.name = "cute.ampere", .operators = "_quantized_linear", .rank = 1});

}  // namespace
}  // namespace opsmith::quantized
