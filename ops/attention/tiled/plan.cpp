#include "plan.h"

#include <cmath>

#include "opsmith/h100.h"
#include "opsmith/sparse/tiles.h"

namespace opsmith::attention {
namespace {

constexpr const char* kOperands[] = {"q", "k", "v", "out", "result", "grad", "grad_q", "grad_k", "grad_v"};

int64_t blocks_of(const Attention& call, const Tiling& tiling) {
  const bool has_spare = tiling.by_key && tiling.shifts_keys && call.has_lengths;
  return ceil_div(tiling.by_key ? call.keys : call.queries, tiling.height) + has_spare;
}

int64_t heads_of(const Attention& call, const Tiling& tiling) {
  return tiling.by_key ? call.heads / call.group : call.heads;
}

}  // namespace

int padded_dim(const Attention& call) {
  const int64_t dim = std::max(call.head_dim, call.value_dim);
  return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

void require_tiled(const Problem& problem, const Context& context) {
  const Attention call(problem);
  require(is_half(call.dtype), "tensor cores would round ", call.dtype);
  for (const char* name : kOperands) {
    if (!problem.has(name)) continue;
    const Layout& x = problem[name];
    require(x.shape[3] <= 256, name, " has ", x.shape[3], " features, and a tile holds 256");
    require(x.numel() > 0 && x.alignment == 16 && x.strides[3] == 1 &&
                (x.shape[3] | x.strides[0] | x.strides[1] | x.strides[2]) % 8 == 0,
            name, " is ", x, ", whose rows aren't whole, aligned 16-byte vectors");
  }
  require(call.batches * call.heads * ceil_div(std::max(call.queries, call.keys) + 128, 32) < (1 << 30),
          "there are too many blocks of rows");
  require(std::abs(call.scale) < 1e30, "scale is too large for float32");
  require(TensorTiles(call, false).count() < (1 << 30), "the mask has too many tiles");
  if (!call.pattern) return;
  sparse::require_canonical(*call.pattern);
  require(call.pattern->nnz() > 0, "the mask has no entries");
  sparse::require_modest(problem, "the mask's tiles",
                         4.0 * kMaskWords * static_cast<double>(PatternTiles::count(context, *call.pattern)) -
                             4.0 * static_cast<double>(call.pattern->nnz()));
}

void require_hopper(const Problem& problem) {
  require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name);
  require(!problem.has("lengths") || !problem.has("mask"),
          "with lengths its tiles of keys move, and a mask's tiles can't");
  for (const char* name : {"q", "k", "v", "grad"}) {
    if (!problem.has(name)) continue;
    const Layout& x = problem[name];
    require(x.rank() == 4 && x.strides[0] >= 0 && x.strides[1] >= 0 && x.strides[2] >= x.shape[3], name,
            " is ", x, ", whose rows overlap or go backwards");
  }
}

Work::Work(const Context& context, const Attention& call, const Tiling& tiling) {
  const int64_t blocks = blocks_of(call, tiling);
  items = static_cast<double>(call.batches * heads_of(call, tiling) * blocks * tiling.splits);
  const Band band = tiling.by_key ? call.band(call.keys).transposed() : call.band(call.keys);
  const int64_t samples = std::min<int64_t>(blocks, 64);
  for (int64_t i = 0; i < samples; ++i) {
    const auto top = static_cast<int>((2 * i + 1) * blocks / (2 * samples) * tiling.height);
    const int64_t end =
        ceil_div(std::max(band.end(std::min(top + tiling.height, band.rows) - 1), 0), tiling.width);
    const auto steps = static_cast<double>(std::max<int64_t>(end - band.first(top) / tiling.width, 0));
    mean_steps += steps / static_cast<double>(samples), most_steps = std::max(most_steps, steps);
  }
  if (call.pattern) {
    const double listed = static_cast<double>(PatternTiles::count(context, *call.pattern)) * kMaskTile /
                          tiling.width / static_cast<double>(ceil_div(band.rows, kMaskTile));
    mean_steps = std::min(mean_steps, listed), most_steps = std::min(most_steps, 1.5 * listed);
  }
  const int heads = tiling.by_key ? call.group : 1;
  mean_steps *= static_cast<double>(heads) / tiling.splits;
  most_steps = heads * std::ceil(most_steps / tiling.splits);
}

double Work::seconds(int at_once, double step_seconds, double overhead) const {
  // Items of one length run in waves. Uneven ones fill the last wave's gaps.
  const bool is_even = most_steps < 1.2 * mean_steps + 1;
  const double waves = is_even ? std::ceil(items / at_once) : items / at_once;
  return step_seconds * std::max(waves * (mean_steps + overhead), most_steps + overhead);
}

double with_traffic(const Problem& problem, double seconds) {
  return std::pow(std::pow(seconds, 4) + std::pow(problem.bytes() / h100::kBytesPerSecond, 4), 0.25);
}

TiledPass::TiledPass(const Attention& call, const Tiling& tiling, Planner& planner) : by_key_(tiling.by_key) {
  const Gpu& gpu = planner.context().gpu();
  const int64_t blocks = blocks_of(call, tiling), heads = heads_of(call, tiling), all = call.batches * heads;
  // A head streams K and V, or Q, dO and the float32 dQ of its whole group.
  const int64_t streamed =
      padded_dim(call) * (by_key_ ? int64_t{8} * call.queries * call.group : int64_t{4} * call.keys);
  const int64_t fitting = gpu.l2_bytes / 2 / streamed * (by_key_ ? 1 : call.group);
  const int64_t together = std::min(std::max(fitting, ceil_div(gpu.multiprocessors, blocks)), all);
  schedule_ = {.blocks = static_cast<int>(blocks),
               .heads = static_cast<int>(heads),
               .all_heads = static_cast<int>(all),
               .splits = tiling.splits,
               .section_heads = static_cast<int>(together),
               .sections = static_cast<int>(all / together),
               .is_descending = (call.right < call.left) != by_key_};
  if (call.has_mask) {
    tensor_ = TensorTiles(call, by_key_);
    tensor_.reserve(planner);
  }
  if (call.pattern) {
    planner.note(PatternTiles::count(planner.context(), *call.pattern), " tiles of 128x128 hold the mask's ",
                 call.pattern->nnz(), " entries");
  }
  planner.uses_tensor_cores();
}

void TiledPass::prepare(const Context& context, const Attention& call) const {
  if (call.pattern) PatternTiles::of(context, *call.pattern, by_key_);
}

Tiled TiledPass::begin(const Context& context, const Attention& call) const {
  const TileMask mask = call.pattern    ? PatternTiles::of(context, *call.pattern, by_key_).view
                        : call.has_mask ? tensor_.run(context, call)
                                        : TileMask{};
  const auto scale = static_cast<float>(call.scale);
  const bool scales_first = call.is_additive() || scale < 1e-30F;
  return {call, mask, schedule_, scales_first, scale, scales_first ? 1 : scale};
}

}  // namespace opsmith::attention
