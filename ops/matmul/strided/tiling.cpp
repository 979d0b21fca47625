#include "tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "../../common/occupancy.h"

namespace opsmith::strided {
namespace {

using device::FastDivmod;

constexpr int64_t kLargestSize = int64_t{1} << 30;
constexpr int kLargestCluster = 8;

bool has_lines(const Matrix& x) {
  return x.columns == 1 || x.column_stride == 1 || x.rows == 1 || x.row_stride == 1;
}

/// A line of one element is contiguous at any stride, but is the last resort.
bool lines_are_rows(const Matrix& x) {
  const auto length = [](int64_t size, int64_t stride) { return size == 1 || stride == 1 ? size : 0; };
  return length(x.columns, x.column_stride) >= length(x.rows, x.row_stride);
}

/// An element that a lane of the first warp touches, with all the others at once.
struct Touch {
  int matrix, row, column;
};
using Touches = std::array<Touch, 32>;

/// Lays out `matrices` tiles of rows × columns. The pitches are the least, or the best for `touches`.
/// Copying line by line is taken to cost as much as `line_cost` bank conflicts.
TileLayout lay_out(const Matrix& x, int matrices, int rows, int columns, const Touches* touches,
                   int line_cost) {
  using Run = TileLayout::Run;
  const int size = size_of(x.dtype);
  const int chunk = kMaxAlignment / size;
  const bool by_rows = lines_are_rows(x);
  const Matrix lined = by_rows ? x : x.transposed();
  const int lines = by_rows ? rows : columns;
  const int length = by_rows ? columns : rows;
  const auto with = [&](Run run, int padding) {
    // No two runs share a chunk, and each keeps its alignment.
    const auto pitch = [&](int least, int64_t stride) {
      return least + chunk - 1 + static_cast<int>((stride - least + 1) & (chunk - 1));
    };
    TileLayout layout{
        .by_rows = by_rows, .run = run, .line_stride = lined.row_stride, .matrix_stride = x.batch_stride()};
    layout.line_pitch = run == Run::line ? pitch(length, layout.line_stride) + padding * chunk : length;
    const int matrix = lines * layout.line_pitch;
    layout.matrix_pitch = run == Run::tile
                              ? matrix
                              : pitch(matrix, layout.matrix_stride) + (run == Run::matrix) * padding * chunk;
    layout.elements = static_cast<int>(round_up(matrices * layout.matrix_pitch + chunk, chunk));
    const bool aligned = run == Run::line && lined.row_major() && lined.row_alignment() == kMaxAlignment &&
                         (length % chunk == 0 || length == lined.columns);
    const int longest = run == Run::line ? length : run == Run::matrix ? matrix : matrices * matrix;
    layout.chunks = static_cast<int>(ceil_div(longest + (aligned ? 0 : chunk - 1), chunk));
    layout.runs = run == Run::line ? lines : 1;
    return layout;
  };
  const bool packs_lines = length == lined.columns && (lined.rows == 1 || lined.row_stride == length);
  const bool packs_matrices =
      packs_lines && lines == lined.rows && x.batch_stride() == int64_t{lines} * length;
  TileLayout best = with(packs_matrices ? Run::tile : packs_lines ? Run::matrix : Run::line, 0);
  if (!touches) return best;

  const auto conflicts = [&](const TileLayout& layout) {
    std::array<int, 32> offsets{};
    std::ranges::transform(*touches, offsets.begin(), [&](Touch at) {
      return size * (std::min(at.matrix, matrices - 1) * layout.matrix_pitch +
                     std::min(at.row, rows - 1) * layout.row_pitch() +
                     std::min(at.column, columns - 1) * layout.column_pitch());
    });
    // Padding costs memory and copies, so it must pay for itself.
    return (bank_conflicts(offsets) + (layout.run == Run::line ? line_cost : 0) + 0.5) * layout.elements;
  };
  for (const Run run : {Run::matrix, Run::line}) {
    for (int padding = 0; padding < 8 && (packs_lines || run == Run::line); ++padding) {
      if (const TileLayout other = with(run, padding); conflicts(other) < conflicts(best)) best = other;
    }
  }
  return best;
}

/// A thread keeps to one run for as long as it can, but several must share it for whole sectors to move.
TileLayout shared_among(TileLayout layout, int threads, int matrices) {
  const int each = layout.run == TileLayout::Run::tile ? threads : threads / matrices;
  const auto lanes = static_cast<int>(
      ceil_div(layout.chunks, ceil_div(layout.chunks, std::max(each / layout.runs, std::min(each, 8)))));
  layout.lanes = FastDivmod(lanes);
  layout.runs_at_once = FastDivmod(std::min(each / lanes, layout.runs));
  layout.run_step = layout.runs_at_once.value() * layout.line_stride;
  return layout;
}

/// The float32 sums of one part, whose odd pitch suits both ways of writing them.
TileLayout lay_out_sums(bool by_rows, int matrices, int rows, int columns) {
  const int line_pitch = (by_rows ? columns : rows) | 1;
  const int matrix_pitch = line_pitch * (by_rows ? rows : columns);
  return {.by_rows = by_rows,
          .line_pitch = line_pitch,
          .matrix_pitch = matrix_pitch,
          .elements = matrices * matrix_pitch | 1};
}

/// Of a, of b and of the output.
std::array<Touches, 3> touches_of(const Tiling& t) {
  std::array<Touches, 3> all{};
  for (int lane = 0; lane < 32; ++lane) {
    if (t.worker.is_warp) {
      all[0][lane] = all[1][lane] = {0, lane / 4, lane % 4};
      all[2][lane] = {0, lane / 4, lane % 4 * 2};
      continue;
    }
    const int column = lane % t.across;
    const int row = lane / t.across % t.down;
    const int part = lane / t.across / t.down % t.parts;
    const int matrix = lane / t.across / t.down / t.parts;
    all[0][lane] = {matrix, row, part};
    all[1][lane] = {matrix, column, part};
    all[2][lane] = {matrix, row, column};
  }
  return all;
}

int registers_of(const Gemm& gemm, WorkerShape worker) {
  const bool splits = worker.is_warp && gemm.a.dtype == DType::float32;
  const int sums = worker.rows * worker.columns * (splits ? 2 : 1) / (worker.is_warp ? 32 : 1);
  return sums > 32 ? 128 : sums >= 16 ? 80 : 64;
}

}  // namespace

Gemm product_of(const Problem& problem) {
  const Gemm gemm(problem);
  const DType dtype = gemm.a.dtype;
  require(is_half(dtype) || dtype == DType::float32, gemm.a.argument, " has dtype ", dtype,
          ", not float16, bfloat16 or float32");
  require(gemm.m > 0 && gemm.n > 0 && gemm.k > 0 && gemm.batches() > 0, "a matrix is empty");
  require(gemm.batch.size() <= 2, "the batch dimensions ", gemm.batch, " don't merge into two");
  require(std::max({gemm.m, gemm.n, gemm.k, gemm.batches()}) < kLargestSize, "M, N, K and the batch are ",
          gemm.m, ", ", gemm.n, ", ", gemm.k, " and ", gemm.batches(), ", but must each be under 2^30");
  for (const Matrix* x : {&gemm.a, &gemm.b})
    require(has_lines(*x), x->argument, " has no contiguous dimension");
  return gemm.n > gemm.m ? gemm.transposed() : gemm;
}

Tiling Tiling::from(const Config& config) {
  const auto setting = [&](const char* name, int most) {
    require(config[name] >= 1 && config[name] <= most, name, " is ", config[name], ", but must be from 1 to ",
            most);
    return static_cast<int>(config[name]);
  };
  const Tiling tiling{.worker = {config["mma"] != 0, setting("rows", 64), setting("columns", 64)},
                      .down = setting("down", kMaxThreads),
                      .across = setting("across", kMaxThreads),
                      .parts = setting("parts", 32),
                      .matrices = setting("matrices", kMaxThreads),
                      .splits = setting("splits", 1024),
                      .depth = setting("depth", kLongestStage)};
  require(tiling.down * tiling.across * tiling.parts <= kMaxThreads && tiling.threads() <= kMaxThreads,
          "a block would have over ", kMaxThreads, " threads");
  require(tiling.depth % 8 == 0, "depth is ", tiling.depth, ", which isn't a multiple of 8");
  return tiling;
}

Config Tiling::config() const {
  return {{"mma", worker.is_warp}, {"rows", worker.rows}, {"columns", worker.columns},
          {"down", down},          {"across", across},    {"parts", parts},
          {"matrices", matrices},  {"splits", splits},    {"depth", depth}};
}

int Tiling::threads() const {
  // Threads beyond the workers still copy.
  return static_cast<int>(
      std::max<int64_t>(round_up(down * across * parts * matrices * (worker.is_warp ? 32 : 1), 32), 128));
}

Schedule::Schedule(const Gemm& gemm, const Tiling& t, const Gpu& gpu, bool avoids_conflicts) {
  Parameters& p = fixed;
  const int64_t inner = gemm.batch.size() > 0 ? gemm.batch[-1] : 1;
  p.tile_m = static_cast<int>(std::min<int64_t>(t.down * t.worker.rows, gemm.m));
  p.tile_n = static_cast<int>(std::min<int64_t>(t.across * t.worker.columns, gemm.n));
  p.matrices = static_cast<int>(std::min<int64_t>(t.matrices, inner));
  p.split_k = static_cast<int>(round_up(ceil_div(gemm.k, t.splits), 8));
  p.depth = std::min(t.depth, p.split_k);
  p.splits = FastDivmod(ceil_div(gemm.k, p.split_k));
  p.tiles_n = FastDivmod(ceil_div(gemm.n, p.tile_n));
  p.tiles_m = FastDivmod(ceil_div(gemm.m, p.tile_m));
  p.groups = FastDivmod(ceil_div(inner, p.matrices));
  p.across = FastDivmod(t.across);
  p.down = FastDivmod(t.down);
  p.parts = FastDivmod(t.parts);
  const uint32_t splits = p.splits.value();
  blocks =
      int64_t{splits} * p.tiles_n.value() * p.tiles_m.value() * p.groups.value() * (gemm.batches() / inner);
  turns = ceil_div(p.split_k, p.depth);

  const bool clusters = gpu.hopper && splits <= kLargestCluster && std::has_single_bit(splits);
  p.is_bare = gemm.bare() && gemm.out.dtype == gemm.a.dtype;
  p.finish = t.parts == 1 && p.is_bare && has_lines(gemm.out) ? Finish::chunks : Finish::elements;
  if (splits > 1) p.finish = clusters ? Finish::cluster : Finish::partials;
  const auto touches = avoids_conflicts ? touches_of(t) : std::array<Touches, 3>();
  const auto layout = [&](const Matrix& x, int rows, int columns, int which) {
    return shared_among(lay_out(x, p.matrices, rows, columns, avoids_conflicts ? &touches[which] : nullptr,
                                which == 2 ? 4 : 0),
                        t.threads(), p.matrices);
  };
  const auto depth = static_cast<int>(std::min<int64_t>(p.depth, gemm.k));
  p.a = layout(gemm.a, p.tile_m, depth, 0);
  p.b = layout(gemm.b.transposed(), p.tile_n, depth, 1);
  p.out = p.finish == Finish::chunks ? layout(gemm.out, p.tile_m, p.tile_n, 2)
                                     : lay_out_sums(p.finish == Finish::partials || lines_are_rows(gemm.out),
                                                    p.matrices, p.tile_m, p.tile_n);
  p.out_length = FastDivmod(p.out.by_rows ? p.tile_n : p.tile_m);
  p.out_lines = FastDivmod(p.out.by_rows ? p.tile_m : p.tile_n);

  const int64_t size = size_of(gemm.a.dtype);
  p.stage_bytes = (p.a.elements + p.b.elements) * size_of(gemm.a.dtype);
  const int64_t stages = std::min<int64_t>(turns, kStages) * p.stage_bytes;
  const int64_t sums =
      p.out.elements * (p.finish == Finish::chunks ? size : t.parts * int64_t{sizeof(float)});
  shared_bytes = std::max(stages, sums);
  p.inbox = static_cast<int>(shared_bytes);
  if (p.finish == Finish::cluster)
    shared_bytes += round_up(p.matrices * p.tile_m * p.tile_n, 32 * splits) * int64_t{sizeof(float)};
  resident = resident_blocks(gpu, t.threads(), registers_of(gemm, t.worker), shared_bytes);
  p.prefetching_blocks = resident * gpu.multiprocessors;
}

}  // namespace opsmith::strided
