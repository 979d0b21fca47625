// A layer for a few rows of x, which reads only the bitmap and the kept values. Each warp streams 16 features
// over its own share of K, and expands them in registers as the A operand of mma.sync.
//
// A sum may take K in any order. So a thread takes 64 adjacent columns of a run for each of its two features,
// and walks their values with one pointer, where the usual fragment layout would need a popcount for each
// pair. The load/store unit is the bottleneck, so both the copies and the walk spend ALU work to spare it.
#include <vector>

#include "../../common/bitmap.h"
#include "../../common/pack.h"
#include "../../common/registers.cuh"
#include "opsmith/cost.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/row_store.cuh"
#include "opsmith/device/cp_async.cuh"
#include "opsmith/device/mma_sync.cuh"

namespace opsmith::bitmap {
namespace {

constexpr int kFeatures = 16;  // of a warp
constexpr int kThreadColumns = kRunColumns / 4;
/// A thread's columns of x, padded so that the 16-byte loads have no bank conflicts.
constexpr int kPieceBytes = 2 * kThreadColumns + 16;
constexpr int kRowBytes = 4 * kPieceBytes;
constexpr int kLineValues = 64;  // in a cache line
constexpr int kSumsPitch = kFeatures + 4;

/// The warps whose registers fit on an SM.
OPSMITH_HOST_DEVICE constexpr int most_warps(int tile_m) {
  return tile_m == 32 ? 16 : tile_m == 16 ? 20 : 24;
}

/// Each of the two stages has every warp's values for one run, and then each split's rows of x.
struct Tiling {
  int across;  ///< warps with different features
  int splits;  ///< warps with different shares of K
  int tile_m;
  int rows;   ///< of x that a stage has room for
  int steps;  ///< the runs of each split
  int pitch;  ///< the bytes of one feature in a stage
  int tiles_n;

  OPSMITH_HOST_DEVICE int warps() const { return across * splits; }
  OPSMITH_HOST_DEVICE int values_bytes() const { return warps() * kFeatures * pitch; }
  OPSMITH_HOST_DEVICE int stage_bytes() const { return values_bytes() + splits * rows * kRowBytes; }
  int shared_bytes() const { return std::max(2 * stage_bytes(), warps() * tile_m * kSumsPitch * 4); }
};

struct Weight {
  const uint2* bitmap;
  const uint32_t* starts;
  const uint16_t* values;
  uint32_t count;  ///< of the values
  int rows, columns, runs;
};

/// A thread's part of one run, for its two features.
struct Run {
  uint2 bits[2];
  uint32_t starts[2];
};

/// One warp's reads of the weight, a run at a time. The last feature stands in for any past it.
class ValueLoader {
 public:
  __device__ ValueLoader(const Weight& weight, int feature, int first_run, int pitch)
      : weight_(weight),
        pitch_(pitch),
        bitmap_(kept(weight.bitmap + threadIdx.x % 4)),
        columns_left_(weight.columns - first_run * kRunColumns - lane() % 4 * kThreadColumns) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(feature + 8 * half + static_cast<int>(threadIdx.x % 32 / 4), weight.rows - 1);
      runs_[half] = kept(row * weight.runs + first_run);
    }
  }

  /// This is safe before `pdl_wait`, since a stale start would only prefetch other values.
  __device__ void prefetch() const {
    const int line = threadIdx.x % 4;
#pragma unroll
    for (const uint32_t run : runs_) {
      device::prefetch_to_l2(bitmap_ + int64_t{4} * run);
      const uint32_t at = min(__ldcv(weight_.starts + run), weight_.count) + kLineValues * line;
      if (kLineValues * line < pitch_ && at < weight_.count) device::prefetch_to_l2(weight_.values + at);
    }
  }

  __device__ Run next_run() {
    Run made;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t run = runs_[half]++;
      asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(made.bits[half].x), "=r"(made.bits[half].y)
                   : "l"(reinterpret_cast<const char*>(bitmap_) + uint64_t{run} * (4 * kRunWords)));
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(made.starts[half]) : "l"(weight_.starts + run));
    }
    return made;
  }

  /// Starts to copy the next run's values, and gives the addresses where this thread's end. Copies are of
  /// aligned 16-byte chunks, so a feature's values begin up to 14 bytes into its room.
  __device__ uint2 fetch(Run& run, uint32_t to) {
    const int part = lane() % 4;
    if (columns_left_ < kThreadColumns) {
      for (uint2& bits : run.bits) bits.x &= low_bits(columns_left_), bits.y &= low_bits(columns_left_ - 32);
    }
    columns_left_ -= kRunColumns;
    // The four threads of a feature scan their counts, with one feature in each half of a word.
    uint32_t through = count_of(run.bits[0]) | count_of(run.bits[1]) << 16;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0U, through, distance, 4);
      through += part >= distance ? earlier : 0;
    }
    const uint32_t starts[2] = {min(run.starts[0], weight_.count), min(run.starts[1], weight_.count)};
    through += starts[0] % 8 | starts[1] % 8 << 16;

    if (__all_sync(~0U, max(starts[0], starts[1]) + kRunColumns + 8 <= weight_.count)) {
      copy_features<true>(to, starts, through);
    } else {
      copy_features<false>(to, starts, through);
    }
    const uint32_t room = to + lane() / 4 * pitch_;
    return {room + 2 * (through & 0xffff), room + 8 * pitch_ + 2 * (through >> 16)};
  }

 private:
  static __device__ uint32_t lane() { return threadIdx.x % 32; }
  static __device__ uint32_t count_of(uint2 bits) { return __popc(bits.x) + __popc(bits.y); }
  static __device__ uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

  /// Eight lanes copy one feature at a time, so that each of their requests is for a single cache line.
  template <bool kIsInside>
  __device__ void copy_features(uint32_t to, const uint32_t (&starts)[2], uint32_t through) const {
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      const uint32_t lengths = __shfl_sync(~0U, through, 4 * quad + 3, 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t first = __shfl_sync(~0U, starts[half] / 8 * 8, 4 * quad, 8);
        const int length = min(static_cast<int>(lengths >> 16 * half & 0xffff), pitch_ >> 1);
        const uint32_t room = to + (8 * half + lane() / 8 * 2 + quad) * pitch_;
        kIsInside ? copy_lines(room, first, length) : copy_or_clear(room, first, length);
      }
    }
  }

  /// A run touches up to five lines. Written in C++, each copy would compute its addresses again.
  __device__ void copy_lines(uint32_t room, uint32_t first, int length) const {
    const auto offset = static_cast<int>(lane() % 8 * 8 - first % kLineValues);
    asm volatile(
        "{.reg .pred p;"
        "setp.lt.u32 p, %2, %3;  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
        "setp.gt.s32 p, %4, 64;  @p cp.async.cg.shared.global.L2::128B [%0 + 128], [%1 + 128], 16;"
        "setp.gt.s32 p, %4, 128; @p cp.async.cg.shared.global.L2::128B [%0 + 256], [%1 + 256], 16;"
        "setp.gt.s32 p, %4, 192; @p cp.async.cg.shared.global.L2::128B [%0 + 384], [%1 + 384], 16;"
        "setp.gt.s32 p, %4, 256; @p cp.async.cg.shared.global.L2::128B [%0 + 512], [%1 + 512], 16;}"
        :
        : "r"(room + 2 * offset), "l"(weight_.values + (first + offset)), "r"(offset), "r"(length),
          "r"(length - offset));
  }

  /// For a run that may pass the end of the values.
  __device__ void copy_or_clear(uint32_t room, uint32_t first, int length) const {
#pragma unroll 1
    for (int at = lane() % 8 * 8; at < length; at += kLineValues) {
      const uint32_t inside = min(weight_.count - min(first + at, weight_.count), 8U);
      auto* to = static_cast<uint16_t*>(__cvta_shared_to_generic(room + 2 * at));
      if (inside % 8 == 0) {
        device::cp_async_zfill(to, weight_.values + (inside ? first + at : 0), 2 * inside);
        continue;
      }
      // A copy of part of a chunk would still read all of it.
#pragma unroll 1
      for (uint32_t i = 0; i < 8; ++i) to[i] = i < inside ? weight_.values[first + at + i] : 0;
    }
  }

  const Weight& weight_;
  const int pitch_;
  const uint2* bitmap_;
  int columns_left_;  ///< from this thread's first in the next run that is fetched
  uint32_t runs_[2];
};

/// Expands a thread's values for one feature into pairs of columns, from the last column to the first.
///
/// It holds one aligned word of two values, and loads the word before that when a pair needs its upper value.
/// That takes half as many loads as there are values. A byte permute then picks the pair from the new word,
/// the old word's lower value and zero. The selectors follow from the parity of each value's position.
class PairExpander {
 public:
  __device__ explicit PairExpander(uint32_t end) : address_(end & ~3U), is_odd_(end >> 1 & 1) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word_) : "r"(address_) : "memory");
  }

  /// Moves to the 32 columns before the present ones.
  __device__ void begin(uint32_t bits) {
    uint32_t parity = bits;  // of the count up to and including each bit
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) parity ^= parity << distance;
    is_odd_ ^= parity >> 31;
    const uint32_t uppers = bits & (parity ^ (is_odd_ - 1));
    loads_ = uppers | uppers >> 1;
    // A column's source is 0 or 1 for a half of the new word, 2 for zero, and 3 for the old word's value.
    constexpr uint32_t kEven = 0x55555555;
    const uint32_t firsts = (uppers & kEven) | (~(bits << 1) & ~kEven);
    const uint32_t seconds = (bits >> 1 & kEven) | (~uppers & ~kEven);
    sources_[0] = __byte_perm(firsts, seconds, 0x5140);
    sources_[1] = __byte_perm(firsts, seconds, 0x7362);
  }

  /// `pair` must count down from 15 to 0.
  __device__ uint32_t take(int pair) {
    const uint32_t old = word_ << 16;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u32 %0, [%1 + -4]; @p sub.u32 %1, %1, 4;}"
                 : "+r"(word_), "+r"(address_)
                 : "r"(loads_ & 1U << 2 * pair)
                 : "memory");
    // Source s is bytes 2s and 2s + 1. A dot product forms those selectors without using the ALU.
    constexpr uint32_t kSteps = 0x2200'0022, kFirstBytes = 0x1010;
    const uint32_t sources = sources_[pair / 8] >> pair % 4 * 2 & 0x03030303;
    const uint32_t selector =
        pair / 4 % 2 ? __dp2a_hi(kSteps, sources, kFirstBytes) : __dp2a_lo(kSteps, sources, kFirstBytes);
    uint32_t both;  // __byte_perm would first clear the selector's sign bits.
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(both) : "r"(word_), "r"(old), "r"(selector));
    return both;
  }

 private:
  uint32_t address_;  ///< of `word_`
  uint32_t is_odd_;   ///< whether the position of the present columns' first value is
  uint32_t word_, loads_, sources_[2];
};

/// A warp's sums: 16 features by `kGroups` groups of 8 rows.
template <class T, int kGroups>
class Accumulators {
 public:
  __device__ explicit Accumulators(int rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      x_places_[i] = kept(min(8 * i + lane / 4, rows - 1) * kRowBytes + lane % 4 * kPieceBytes);
  }

  __device__ void add_run(const uint2 (&bits)[2], uint2 ends, const char* x) {
    PairExpander features[2] = {PairExpander(ends.x), PairExpander(ends.y)};
#pragma unroll
    for (int first = kThreadColumns - 8; first >= 0; first -= 8) {
      if (first % 32 == 24) {
#pragma unroll
        for (int half = 0; half < 2; ++half) features[half].begin(first < 32 ? bits[half].x : bits[half].y);
      }
      uint32_t a[2][4];
#pragma unroll
      for (int pair = 3; pair >= 0; --pair) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          a[pair / 2][pair % 2 * 2 + half] = features[half].take(first % 32 / 2 + pair);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 b = *reinterpret_cast<const uint4*>(x + x_places_[group] + 2 * first);
        device::mma_sync<T>(sums_[group], a[0], b.x, b.y);
        device::mma_sync<T>(sums_[group], a[1], b.z, b.w);
      }
    }
  }

  /// Transposes the sums into rows of features.
  __device__ void stage(float (*to)[kSumsPitch]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kGroups * 4; ++i)
      to[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums_[i / 4][i % 4];
  }

 private:
  int x_places_[kGroups];
  float sums_[kGroups][4] = {};
};

template <class T, int kGroups>
__global__ __launch_bounds__(32 * most_warps(8 * kGroups),
                             1) void ampere_bitmap(const __grid_constant__ GemmCall call,
                                                   const __grid_constant__ Weight weight,
                                                   const __grid_constant__ Tiling t,
                                                   const device::RowStore<4> store) {
  char* shared = dynamic_shared_memory();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int split = warp / t.across, member = warp - split * t.across;
  const int first_row = static_cast<int>(blockIdx.x / t.tiles_n) * t.tile_m;
  const int first_feature = static_cast<int>(blockIdx.x % t.tiles_n) * t.across * kFeatures;
  const int rows = min(static_cast<int>(call.m) - first_row, t.tile_m);
  const int first_run = split * t.steps, steps = min(weight.runs - first_run, t.steps);
  const int stage_bytes = kept(t.stage_bytes());
  const uint32_t own_values = kept(device::shared_address(shared) + warp * kFeatures * t.pitch);
  const int own_x = kept(t.values_bytes() + split * t.rows * kRowBytes);

  // The warps of a split share the copy of its x, and each takes whole rows.
  const T* const x_row = kept(call.a.at<T>({}, first_row + member));
  const int x_place = kept(own_x + member * kRowBytes + lane / 8 * kPieceBytes + lane % 8 * 16);
  int k = first_run * kRunColumns + 8 * lane;
  const auto fetch_x = [&](char* stage) {
    const int bytes = 2 * min(max(weight.columns - k, 0), 8);
    const T* from = x_row + (bytes > 0 ? k : 0);
    char* to = stage + x_place;
    k += kRunColumns;
#pragma unroll 1
    for (int row = member; row < rows; row += t.across) {
      device::cp_async_zfill<false>(to, from, bytes);
      from += t.across * call.a.row_stride, to += t.across * kRowBytes;
    }
  };

  ValueLoader loader(weight, first_feature + member * kFeatures, first_run, t.pitch);
  Accumulators<T, kGroups> sums(rows);
  loader.prefetch();
  device::pdl_wait();

  // A run's bits are read two turns before its product, and its values and x one turn before.
  Run ahead = loader.next_run(), now{};
  uint2 ends{};
#pragma unroll 1
  for (int step = -1, filling = 0; step < steps; ++step) {
    device::cp_async_wait<0>();
    if (t.across == 1) {
      __syncwarp();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + split), "r"(32 * t.across) : "memory");
    }
    const Run used = now;
    const uint2 used_ends = ends;
    now = ahead;
    if (step + 1 < steps) {
      ends = loader.fetch(now, own_values + filling);
      fetch_x(shared + filling);
    }
    if (step + 2 < steps) ahead = loader.next_run();
    filling = stage_bytes - filling;
    if (step >= 0) sums.add_run(used.bits, used_ends, shared + filling + own_x);
  }

  // The block adds up its splits in a fixed order.
  __syncthreads();
  auto* staged = reinterpret_cast<float (*)[8 * kGroups][kSumsPitch]>(shared);
  sums.stage(staged[warp]);
  __syncthreads();
  const int fours = t.across * kFeatures / 4;
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * fours; i += blockDim.x) {
    const int row = i / fours, feature = 4 * (i - row * fours);
    device::RowStore<4>::Acc total{};
    for (int from = feature / kFeatures; from < t.warps(); from += t.across) {
      const auto part = reinterpret_cast<const decltype(total)&>(staged[from][row][feature % kFeatures]);
#pragma unroll
      for (int e = 0; e < 4; ++e) total.values[e] += part.values[e];
    }
    store(call, {}, first_row + row, first_feature + feature, total);
  }
}

Tiling tiling_of(const Problem& problem, const Gemm& gemm, const Config& config) {
  const int64_t across = config["across"], splits = config["splits"];
  const int tile_m = gemm.m <= 8 ? 8 : gemm.m <= 16 ? 16 : 32;
  // An odd number of chunks spreads the features over the banks.
  const int64_t chunks = ceil_div(problem.integer("fullest") + 7, 8) | 1;
  return {.across = static_cast<int>(across),
          .splits = static_cast<int>(splits),
          .tile_m = tile_m,
          .rows = static_cast<int>(std::min<int64_t>(tile_m, gemm.m)),
          .steps = static_cast<int>(ceil_div(gemm.k, kRunColumns * splits)),
          .pitch = static_cast<int>(16 * chunks),
          .tiles_n = static_cast<int>(ceil_div(gemm.n, across * kFeatures))};
}

Cost cost_of(const Problem& problem, const Gemm& gemm, const Tiling& t) {
  const Gpu& gpu = problem.gpu();
  const auto on_sm =
      static_cast<double>(ceil_div(ceil_div(gemm.m, t.tile_m) * t.tiles_n, gpu.multiprocessors));
  const int resident = std::min((gpu.shared_memory_per_block + 1024) / (t.shared_bytes() + 1024),
                                most_warps(t.tile_m) / t.warps());
  const double waves = std::ceil(on_sm / resident), runs = on_sm * t.steps * t.warps();
  const double density =
      std::min(static_cast<double>(problem["values"].numel()) / static_cast<double>(gemm.n * gemm.k), 1.0);
  // The more values there are, the more lines are copied, and the more of the lanes' loads meet in a bank.
  const double expanding = 135 + 385 * density, of_x = 4.0 * t.rows * (1 + 2.0 / t.across);
  const double instructions = 780 + 3.0 * t.tile_m;
  return {.trips = 1 + 2 * waves,
          .serial_clocks = waves * 3 * t.splits * t.tile_m,
          .bytes = problem.bytes(),
          .cached_bytes = runs * (kFeatures * (2 * kRunColumns * density + 64) + 512.0 * t.rows / t.across),
          .issue_clocks = runs * instructions / 4,
          .shared_clocks = runs * (expanding + of_x),
          .latency_clocks = waves * t.steps * 2.5 * instructions};
}

constexpr Packing::Rule kRule{.need = Packing::Need::rows, .whole_chunks = true};

class AmpereLayer : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(is_half(gemm.a.dtype), "tensor cores would round ", gemm.a.dtype);
    require(gemm.batches() == 1, "the batch dimensions ", gemm.batch, " don't fold into rows");
    require(gemm.m <= kMostFusedRows, "x has more than ", kMostFusedRows, " rows");
    require(gemm.m > 0 && gemm.n > 0 && problem["values"].numel() > 0 && gemm.k > 0, "an operand is empty");
    require(problem["starts"].numel() < (1 << 30), "the weight has 2^30 runs or more");
    for (const char* name : {"bitmap", "starts", "values"})
      require(problem[name].contiguous() && problem[name].alignment == 16, name,
              " isn't contiguous and aligned");
    const double packing = Packing(gemm.a, gemm.batch, kRule).traffic();
    // The first widths give each SM one block or two, which then all end together.
    const int64_t strips = ceil_div(gemm.n, kFeatures), sms = problem.gpu().multiprocessors;
    std::vector<int64_t> widths{ceil_div(strips, sms), ceil_div(strips, 2 * sms), 1, 2, 4};
    std::ranges::sort(widths);
    widths.erase(std::ranges::unique(widths).begin(), widths.end());
    for (const int64_t across : widths) {
      for (const int splits : {1, 2, 3, 4, 6, 8, 12, 16}) {
        const Config config{{"across", across}, {"splits", splits}};
        const Tiling t = tiling_of(problem, gemm, config);
        const bool has_barriers = across == 1 || splits < 16,
                   is_idle = (splits - 1) * t.steps >= ceil_div(gemm.k, kRunColumns);
        if (across * splits <= most_warps(t.tile_m) && has_barriers && !is_idle &&
            t.shared_bytes() <= problem.gpu().shared_memory_per_block)
          offers.add(config, cost_of(problem, gemm, t).add_pass(packing));
      }
    }
  }

  AmpereLayer(const Problem& problem, Planner& planner)
      : gemm_(problem),
        x_(gemm_.a, gemm_.batch, kRule),
        store_(device::row_store_for<4>(gemm_)),
        tiling_(tiling_of(problem, gemm_, planner.config())) {
    kernel_ = visit_half(gemm_.a.dtype, [&]<class T>(T) {
      return tiling_.tile_m == 8    ? ampere_bitmap<T, 1>
             : tiling_.tile_m == 16 ? ampere_bitmap<T, 2>
                                    : ampere_bitmap<T, 4>;
    });
    gemm_.explain(planner);
    x_.reserve(planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    GemmCall bound = gemm_.bind(call);
    x_.run(context, bound.a);
    const Weight weight{.bitmap = call["bitmap"].as<uint2>(),
                        .starts = call["starts"].as<uint32_t>(),
                        .values = call["values"].as<uint16_t>(),
                        .count = static_cast<uint32_t>(call["values"].numel()),
                        .rows = static_cast<int>(gemm_.n),
                        .columns = static_cast<int>(gemm_.k),
                        .runs = static_cast<int>(ceil_div(gemm_.k, kRunColumns))};
    const device::Grid grid{ceil_div(gemm_.m, tiling_.tile_m) * tiling_.tiles_n, 32 * tiling_.warps(),
                            tiling_.shared_bytes()};
    device::launch(context, grid, kernel_, bound, weight, tiling_, store_);
  }

 private:
  Gemm gemm_;
  Packing x_;
  device::RowStore<4> store_;
  Tiling tiling_;
  void (*kernel_)(GemmCall, Weight, Tiling, device::RowStore<4>);
};

const KernelOf<AmpereLayer> kernel({.name = "cute.ampere", .operators = "_bitmap_linear", .rank = 1});

}  // namespace
}  // namespace opsmith::bitmap
