// Quantises in one launch. A team of threads finds a block's range, and encodes what it still holds in
// registers. Only a huge block is shared among several teams, whose ranges take a launch of their own.
#include <bit>

#include "../../common/runs.h"
#include "../../common/strided_indexer.h"
#include "../weight.h"
#include "opsmith/cuda/launch.h"

namespace opsmith::quantized {
namespace {

constexpr int kThreads = 256;
constexpr int kWide = 32;       // the columns whose int4 codes fill whole words
constexpr int kMostItems = 16;  // for each thread, before a block is shared

struct Job {
  Runs x;
  StridedIndexer<2> matrices;  ///< a matrix's number, and its offset in x
  int rows, block_rows, block_columns, blocks_down, blocks_across;
  int64_t blocks;
  int team;    ///< its threads: up to a warp, or the whole CTA
  int slices;  ///< the teams for each block
  Format format;
  void* values;
  float* scales;
  int8_t* zeros;  ///< null if it is symmetric
  Range* ranges;  ///< of the slices
};

/// One block, as items of `kWidth` adjacent elements.
template <int kWidth>
class BlockItems {
 public:
  using Item = float[kWidth];

  OPSMITH_HOST_DEVICE BlockItems(const Job& job, int64_t index) : job_(job) {
    const int64_t line = index / job.blocks_across;
    const int64_t matrix = job.matrices.shape[0] > 1 ? line / job.blocks_down : 0;
    const auto across = static_cast<int>(index - line * job.blocks_across);
    const auto down = static_cast<int>(line - matrix * job.blocks_down);
    job.matrices.locate(matrix, starts_);
    row_ = down * job.block_rows;
    column_ = across * job.block_columns;
    across_ = std::min(job.block_columns, static_cast<int>(job.x.columns) - column_) / kWidth;
    count = int64_t{std::min(job.block_rows, job.rows - row_)} * across_;
    number = (starts_[0] * job.blocks_down + down) * job.blocks_across + across;
  }

  OPSMITH_HOST_DEVICE void load(int64_t item, Item& to) const {
    const auto [row, column] = place_of(item);
    const Runs& x = job_.x;
    const int64_t start = starts_[1] + row * x.row_stride;
    if constexpr (kWidth == 1) {
      to[0] = x.element<float>(start + column * x.column_stride);
    } else {
      // With the dtype known, all the loads are in flight at once.
      const auto load_runs = [&](DType dtype) {
#pragma unroll
        for (int first = 0; first < kWidth; first += kRun) {
          const Run<float> run = x.known_as(dtype).load<float>(start, column + first);
          for (int i = 0; i < kRun; ++i) to[first + i] = run.values[i];
        }
      };
      x.dtype == DType::bfloat16  ? load_runs(DType::bfloat16)
      : x.dtype == DType::float16 ? load_runs(DType::float16)
                                  : load_runs(DType::float32);
    }
  }

  OPSMITH_HOST_DEVICE void store(int64_t item, const Item& from, const Encoder& encoder) const {
    const auto [row, column] = place_of(item);
    if (job_.format == Format::int4) return store_nibbles(row, column, from, encoder);
    uint8_t* to =
        static_cast<uint8_t*>(job_.values) + (starts_[0] * job_.rows + row) * job_.x.columns + column;
    if constexpr (kWidth == 1) {
      *to = encoder.pair(from[0], 0);
    } else {
      const auto word = [&](int i) {
        return encoder.pair(from[i], from[i + 1]) | encoder.pair(from[i + 2], from[i + 3]) << 16;
      };
#pragma unroll
      for (int i = 0; i < kWidth; i += 16)
        *reinterpret_cast<uint4*>(to + i) = {word(i), word(i + 4), word(i + 8), word(i + 12)};
    }
  }

  OPSMITH_HOST_DEVICE void store_scale(const Encoder& encoder) const {
    job_.scales[number] = encoder.scale;
    if (job_.zeros) job_.zeros[number] = static_cast<int8_t>(encoder.zero);
  }

  int64_t count;
  int64_t number;  ///< its place among the scales

 private:
  OPSMITH_HOST_DEVICE int2 place_of(int64_t item) const {
    const auto down = static_cast<int>(job_.block_rows > 1 ? item / across_ : 0);
    return {row_ + down, column_ + static_cast<int>(item - int64_t{down} * across_) * kWidth};
  }

  /// A single code is added to a word that starts as zeros.
  OPSMITH_HOST_DEVICE void store_nibbles(int row, int column, const Item& from,
                                         const Encoder& encoder) const {
    const int64_t tile = (starts_[0] * ceil_div(job_.rows, kPackedRows) + row / kPackedRows) *
                             ceil_div(job_.x.columns, kPackedColumns) +
                         column / kPackedColumns;
    const Nibble first(row, column);
    uint32_t* to = static_cast<uint32_t*>(job_.values) + tile * kPackedWords + first.lane * 4 + first.word;
    if constexpr (kWidth == 1) {
      const uint32_t bits = (encoder.pair(from[0], 0) & 15) << first.shift;
#ifdef __CUDA_ARCH__
      atomicOr(to, bits);
#else
      *to |= bits;
#endif
    } else {
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) {
        uint32_t word = 0;
#pragma unroll
        for (int i = 2 * lane; i < kWidth; i += 8) {
          const uint32_t pair = encoder.pair(from[i], from[i + 1]);
          word |= ((pair & 15) | (pair & 0xf00) << 8) << i / 8 * 4;
        }
        to[4 * lane] = word;
      }
    }
  }

  const Job& job_;
  int64_t starts_[2];
  int row_, column_, across_;
};

template <int kWidth>
OPSMITH_HOST_DEVICE void widen_to(Range& range, const float (&item)[kWidth]) {
  for (const float value : item) range.add({value, value});
}

__device__ Range over_team(Range range, int team) {
  __shared__ float2 by_warp[kThreads / 32];
  for (int distance = 1; distance < min(team, 32); distance *= 2)
    range.add({__shfl_xor_sync(~0U, range.low, distance), __shfl_xor_sync(~0U, range.high, distance)});
  if (team <= 32) return range;
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = {range.low, range.high};
  __syncthreads();
  for (const float2 each : by_warp) range.add({each.x, each.y});
  return range;
}

template <int kWidth>
__global__ __launch_bounds__(kThreads, 3) void quantize(const __grid_constant__ Job job, bool only_measures) {
  const int lane = threadIdx.x & (job.team - 1);
  const int64_t team = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(job.team) - 1);
  const bool is_shared = job.slices > 1;
  const int64_t index = is_shared ? team / job.slices : team;
  const bool is_spare = index >= job.blocks;
  const BlockItems<kWidth> block(job, is_spare ? 0 : index);
  const int first = static_cast<int>(team - index * job.slices) * job.team + lane;
  const int step = job.slices * job.team;
  device::pdl_wait();

  Range range;
  float item[kWidth] = {};
  int64_t held = -1;
  if (is_shared && !only_measures) {
    for (int slice = lane; slice < job.slices; slice += job.team)
      range.add(job.ranges[index * job.slices + slice]);
  } else {
#pragma unroll 1
    for (int64_t i = first; i < block.count; i += step) block.load(held = i, item), widen_to(range, item);
  }
  range = over_team(range, job.team);
  if (only_measures && lane == 0) job.ranges[team] = range;
  if (only_measures || is_spare) return;

  const Encoder encoder(job.format, !job.zeros, range);
  if (first == 0) block.store_scale(encoder);
#pragma unroll 1
  for (int64_t i = is_shared ? first : held; i >= 0 && i < block.count; i += is_shared ? step : -step) {
    if (i != held) block.load(i, item);
    block.store(i, item, encoder);
  }
}

void quantize_on_host(const Job& job) {
  for (int64_t index = 0; index < job.blocks; ++index) {
    const BlockItems<1> block(job, index);
    Range range;
    float item[1];
    for (int64_t i = 0; i < block.count; ++i) block.load(i, item), widen_to(range, item);
    const Encoder encoder(job.format, !job.zeros, range);
    block.store_scale(encoder);
    for (int64_t i = 0; i < block.count; ++i) block.load(i, item), block.store(i, item, encoder);
  }
}

class Quantize : public Plan {
 public:
  Quantize(const Problem& problem, Planner& planner) {
    const Layout& x = problem["x"];
    for (const char* name : {"values", "scales", "zeros"})
      require(problem[name].contiguous() && problem[name].alignment == kMaxAlignment, name,
              " isn't contiguous and aligned");
    const Block block(problem, "block", x.shape);
    const Dims leading = x.shape.drop_last(2);
    require(leading.size() <= StridedIndexer<2>::kMaxDimensions, "it takes up to ten dimensions");
    const Dims& counts = problem["scales"].shape;
    job_ = {.matrices = {leading, {Layout(x.dtype, x.device, leading).strides, x.strides}},
            .rows = static_cast<int>(x.shape[-2]),
            .block_rows = static_cast<int>(block.rows),
            .block_columns = static_cast<int>(block.columns),
            .blocks_down = static_cast<int>(counts[-2]),
            .blocks_across = static_cast<int>(counts[-1]),
            .blocks = counts.product(),
            .format = format_of(problem["values"].dtype)};
    is_wide_ =
        x.device.is_cuda() && Runs::has_vectors(x) && x.shape[-1] % kWide == 0 && block.columns % kWide == 0;
    const bool is_padded = x.shape[-2] % kPackedRows != 0 || x.shape[-1] % kPackedColumns != 0;
    clears_ = job_.format == Format::int4 && (is_padded || !is_wide_);

    const int64_t items = block.rows * block.columns / (is_wide_ ? kWide : 1);
    const int64_t threads = is_wide_ ? items : ceil_div(items, 8);
    job_.team =
        threads > 64 ? kThreads : static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(threads, 32)));
    job_.slices = static_cast<int>(std::clamp<int64_t>(threads / (kThreads * kMostItems) * 4, 1, 1024));
    if (x.device.is_cuda() && job_.slices > 1)
      ranges_ = planner.reserve(job_.blocks * job_.slices * int64_t{sizeof(Range)});
  }

  void run(const Context& context, const Call& call) const override {
    Job job = job_;
    job.x = Runs(call["x"]);
    job.values = call["values"].data;
    job.scales = call["scales"].as<float>();
    job.zeros = call.flag("symmetric") ? nullptr : call["zeros"].as<int8_t>();
    job.ranges = context.scratch<Range>(ranges_);
    if (!context.device.is_cuda()) {
      if (clears_) memset(job.values, 0, call["values"].bytes());
      return quantize_on_host(job);
    }
    if (clears_) OPSMITH_CUDA(cudaMemsetAsync(job.values, 0, call["values"].bytes(), context.stream));
    const device::Grid grid{ceil_div(job.blocks * job.slices * job.team, kThreads), kThreads};
    const auto kernel = is_wide_ ? quantize<kWide> : quantize<1>;
    if (job.slices > 1) device::launch(context, grid, kernel, job, true);
    device::launch(context, grid, kernel, job, false);
  }

 private:
  Job job_{};
  bool is_wide_, clears_;
  Scratch ranges_;
};

const KernelOf<Quantize> on_gpu({.name = "cuda", .operators = "quantize", .baseline = true});
const KernelOf<Quantize> on_cpu(
    {.name = "cpu", .operators = "quantize", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::quantized
