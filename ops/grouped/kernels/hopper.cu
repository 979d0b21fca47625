// Grouped products of float16 and bfloat16 on Hopper. See ../hopper_grouped.cuh.
#include <algorithm>
#include <cmath>

#include "../../common/pack.h"
#include "../hopper_grouped.cuh"
#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/tensor_map.h"

namespace opsmith::grouped {
namespace {

using device::kSwizzleBytes;

constexpr int kTileK = kSwizzleBytes / 2;
constexpr int64_t kMostGroups = 4096;  // Their ends are kept in shared memory.
constexpr int64_t kLargestSize = 1 << 30;

struct Tiling {
  int tile_n;
  bool pingpong;
  bool pair;  ///< two CTAs along N share their rows of a

  int tile_m() const { return pingpong ? 64 : 128; }
  int stage_bytes() const { return (tile_m() + tile_n) * kSwizzleBytes; }
  GroupTiling of(const Grouped& grouped) const {
    return {static_cast<int>(grouped.groups), tile_m(),
            grouped.splits_terms ? static_cast<int>(ceil_div(grouped.a.rows, tile_m())) : 0,
            static_cast<int>(ceil_div(grouped.b.columns, tile_n << int{pair}))};
  }
  /// However the groups share out the rows.
  int64_t most_tiles(const Grouped& grouped) const {
    const int64_t rows = ceil_div(grouped.a.rows, tile_m());
    return of(grouped).tiles_n * (grouped.splits_terms ? rows * grouped.groups : rows + grouped.groups);
  }
};

/// The ragged dimension must run across the rows in memory, since a TMA box starts on 16 bytes.
struct Operands {
  explicit Operands(const Grouped& grouped)
      : a(grouped.a, {1}, {grouped.splits_terms ? Packing::Need::columns : Packing::Need::rows}),
        b(grouped.b, {grouped.groups}, {grouped.splits_terms ? Packing::Need::rows : Packing::Need::either}) {
  }

  Packing a, b;
};

/// The sizes are on the device, so this takes the groups to be about equal.
Cost cost_of(const Problem& problem, const Grouped& grouped, const Tiling& t) {
  const auto groups = static_cast<double>(grouped.groups);
  const double length = static_cast<double>(grouped.ragged()) / groups;
  const auto pieces = [&](int size) { return std::max(length / size + 0.5, std::min(length, 1.0)); };
  const double tiles_m = pieces(t.tile_m());
  const double slices = pieces(64);
  const auto k_tiles = static_cast<double>(ceil_div(grouped.a.columns, kTileK));
  const double per_sm = groups * (t.of(grouped).tiles_n << int{t.pair}) / problem.gpu().multiprocessors;
  const double waves = std::ceil(per_sm * tiles_m);
  const Operands operands(grouped);
  Cost cost{.model = "grouped",
            .serial_clocks = (t.pingpong ? 1 : waves) * (490 + 3.5 * t.tile_n) + 350 * t.pair,
            .bytes = problem.bytes(),
            .cached_bytes = waves * k_tiles * (t.tile_m() / (1.0 + t.pair) + t.tile_n) * kSwizzleBytes / 2.5,
            .math_clocks = waves * slices / tiles_m * k_tiles * (2 * t.tile_n + 40)};
  return cost.add_pass(operands.a.traffic() + operands.b.traffic());
}

/// Makes a result the batch of windows that end at each of its rows.
void to_windows(MatrixView& out, int64_t rows) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(out.data) - rows * out.row_stride * size_of(out.dtype);
  out.data = reinterpret_cast<void*>(first);  // NOLINT(performance-no-int-to-ptr): it is outside the tensor
  out.batch_strides = {0, out.row_stride};
}

class HopperGroupedPlan : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Grouped grouped(problem);
    require(problem.gpu().hopper, "it needs a Hopper GPU");
    require(is_half(grouped.a.dtype), "a has dtype ", grouped.a.dtype, ", not float16 or bfloat16");
    require(grouped.a.rows > 0 && grouped.a.columns > 0 && grouped.b.columns > 0, "a matrix is empty");
    require(grouped.groups >= 1 && grouped.groups <= kMostGroups, "it takes 1 to ", kMostGroups,
            " groups, not ", grouped.groups);
    require(std::max({grouped.a.rows, grouped.a.columns, grouped.b.columns}) < kLargestSize,
            "a size is over 2^30");
    for (const int tile_n : {256, 128}) {
      for (const bool pingpong : {false, true}) {
        for (const bool pair : {false, true}) {
          const Tiling t{tile_n, pingpong, pair};
          // In ping-pong, a warpgroup must know how many stages the other's tile takes.
          if ((pingpong && grouped.splits_terms) || (pair && grouped.b.columns <= tile_n)) continue;
          if (t.most_tiles(grouped) >= kLargestSize) continue;
          const Config config{{"tile_n", tile_n}, {"pingpong", pingpong}, {"pair", pair}};
          grouped.splits_terms ? offers.add(config) : offers.add(config, cost_of(problem, grouped, t));
        }
      }
    }
  }

  HopperGroupedPlan(const Problem& problem, Planner& planner) : grouped_(problem), operands_(grouped_) {
    const Config& config = planner.config();
    const Tiling t{config["tile_n"] == 256 ? 256 : 128, config["pingpong"] != 0, config["pair"] != 0};
    kernel_ = t.tile_n == 256 ? hopper_grouped<256> : hopper_grouped<128>;
    tiling_ = t.of(grouped_);
    allot_shared_memory(t, problem.gpu().shared_memory_per_block);
    grid_.cluster = 1 + int{t.pair};
    grid_.blocks = std::min<int64_t>(t.most_tiles(grouped_), problem.gpu().multiprocessors / grid_.cluster) *
                   grid_.cluster;

    const auto load = [](int rows, bool mn_major, bool multicast) {
      const int boxes = mn_major ? rows / 64 : multicast ? 2 : 1;
      return device::OperandLoad{boxes, rows / boxes, mn_major, multicast};
    };
    const Matrix& out = grouped_.out;
    fixed_.scheduler = {t.pair ? device::ClusterShape::m1n2 : device::ClusterShape::m1n1, 1, 1, 1, 1, 1};
    fixed_.a_load = load(t.tile_m(), !operands_.a.by_rows(), t.pair);
    fixed_.b_load = load(t.tile_n, operands_.b.by_rows(), false);
    fixed_.tile_m = t.tile_m();
    fixed_.k_tiles = static_cast<int>(ceil_div(grouped_.a.columns, kTileK));
    fixed_.tile_k = kTileK;
    fixed_.math = grouped_.a.dtype == DType::bfloat16 ? device::Math::bf16 : device::Math::f16;
    fixed_.pingpong = t.pingpong;
    fixed_.tma_store = has_aligned_rows(out) && out.columns * size_of(out.dtype) % 16 == 0;
    fixed_.bare = fixed_.tma_store && is_half(out.dtype);

    operands_.a.reserve(planner);
    operands_.b.reserve(planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    device::HopperParameters p = fixed_;
    p.call = grouped_.bind(call);
    operands_.a.run_with(context, p.call.a, operands_.b, p.call.b);
    const auto in_memory = [](const Packing& x) {
      return x.by_rows() ? x.matrix() : x.matrix().transposed();
    };
    const auto map = [&](MatrixView& view, const Matrix& x, bool is_ragged, int box_rows) {
      if (is_ragged) view.batch_strides = {0, x.leading()};
      const BatchIndex batches{1, is_ragged ? x.rows + 1 : grouped_.groups};
      return device::make_tensor_map(view,
                                     {x.rows, x.columns, x.leading(), batches, box_rows, kSwizzleBytes});
    };
    p.a = map(p.call.a, in_memory(operands_.a), grouped_.splits_terms, p.a_load.box_rows);
    p.b = map(p.call.b, in_memory(operands_.b), grouped_.splits_terms, p.b_load.box_rows);
    if (p.tma_store) p.call.out.row_stride = grouped_.out.leading();
    if (!grouped_.splits_terms) to_windows(p.call.out, p.call.m);
    if (p.tma_store) p.out = map(p.call.out, grouped_.out, !grouped_.splits_terms, 16);
    device::launch(context, grid_, kernel_, p, {grouped_.offsets(call), tiling_, table_});
  }

 private:
  /// Stages come first, since a fourth matters more than a second buffer.
  void allot_shared_memory(const Tiling& t, int limit) {
    constexpr int kBuffers = device::kConsumerWarps * device::kBufferBytes;
    const int table_bytes = 4 * (tiling_.groups + 1);
    const int room = limit - device::kHeaderBytes - table_bytes;
    fixed_.stages = std::min((room - kBuffers) / t.stage_bytes(), 8);
    fixed_.buffers = std::min((room - fixed_.stages * t.stage_bytes()) / kBuffers, device::kMaxBuffers);
    table_ = device::kHeaderBytes + fixed_.stages * t.stage_bytes() + fixed_.buffers * kBuffers;
    grid_.shared_bytes = table_ + table_bytes;
  }

  Grouped grouped_;
  Operands operands_;
  void (*kernel_)(device::HopperParameters, GroupParameters);
  GroupTiling tiling_{};
  int table_ = 0;
  device::Grid grid_{0, device::kHopperThreads};
  device::HopperParameters fixed_{};
};

const KernelOf<HopperGroupedPlan> of_rows({.name = "cute.hopper", .operators = "grouped_matmul"});
// This form isn't verified on a GPU, so it has no estimate and ranks after the baseline.
const KernelOf<HopperGroupedPlan> of_terms({.name = "cute.hopper",
                                            .operators = "_grouped_sums",
                                            .rank = 101});

}  // namespace
}  // namespace opsmith::grouped
