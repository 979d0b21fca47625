#include "blocks.h"

#include "estimate.h"
#include "passes/passes.h"

namespace opsmith::sparse {
namespace {

const TileCount& count_of(const Problem& problem, const Context& context, Tiling tiling) {
  return TileCount::of(context, problem.prepared<Pattern>("W"), tiling);
}

int64_t packed_bytes(const Problem& problem, Tiling tiling, const TileCount& count) {
  return count.tiles * tiling.area() * size_of(problem["x"].dtype);
}

bool is_in_place(const Problem& problem, Tiling tiling, const TileCount& count, BlockPlan::Reads reads) {
  const bool all_full = count.entries == (count.tiles - count.empty_row_blocks) * tiling.area();
  if (!all_full || count.entries == 0 || count.entries != problem.prepared<Pattern>("W").nnz()) return false;
  if (problem.has("weight")) return true;
  const Layout& values = problem["W_values"];
  return reads == BlockPlan::Reads::in_place && values.contiguous() && values.alignment == 16;
}

/// The dense weight's row stride, or 0 if there is none. Kernels index it by 16-byte vectors, in 32 bits.
int64_t checked_dense_stride(const Problem& problem) {
  if (!problem.has("weight")) return 0;
  const opsmith::Matrix weight = Gemm(problem).b.transposed();
  require(weight.row_major() && weight.row_alignment() >= 16,
          "the rows of the weight aren't whole, aligned 16-byte vectors");
  require(weight.leading() < 1 << 24 && weight.rows * weight.leading() / 8 <= kLargestCount,
          "the rows of the weight are too far apart");
  return weight.leading();
}

void remove_blocks(Entries& entries, const Config& settings) {
  remove_tiles(entries, Tiling::from(settings));
}

}  // namespace

std::vector<BlockPlan::Choice> BlockPlan::choices(const Problem& problem, const Context& context, int side,
                                                  Reads reads) {
  const auto& pattern = problem.prepared<Pattern>("W");
  require_canonical(pattern);
  const bool dense = checked_dense_stride(problem) > 0;
  std::vector<Choice> found;
  for (const int least : {1, side * side / kBreakEven}) {
    const Tiling tiling{side, side, least};
    const TileCount& count = count_of(problem, context, tiling);
    const int64_t left = pattern.nnz() - count.entries;
    if (least > 1 && (left == 0 || count.entries == 0)) continue;
    const bool in_place = is_in_place(problem, tiling, count, reads);
    if (dense && !in_place) continue;
    const double packing =
        in_place ? 0 : estimate::pass(2.0 * static_cast<double>(packed_bytes(problem, tiling, count)));
    if (const auto rest = Remainder::seconds(problem, left))
      found.push_back({tiling, count.tiles, packing + *rest});
  }
  // A mask that is made of larger blocks is also made of the smallest.
  require(!dense || !found.empty() || side > 32, "the mask isn't made of whole blocks of 32x32");
  return found;
}

BlockPlan::BlockPlan(const Problem& problem, Planner& planner, Reads reads)
    : tiling_(Tiling::from(planner.config())),
      remainder_(problem, planner,
                 problem.prepared<Pattern>("W").nnz() - count_of(problem, planner.context(), tiling_).entries,
                 remove_blocks, tiling_.config()),
      dense_stride_(checked_dense_stride(problem)) {
  require(tiling_.height == tiling_.width && (tiling_.width == 32 || tiling_.width == 64),
          "it has no block of ", tiling_.height, "x", tiling_.width);
  const TileCount& count = count_of(problem, planner.context(), tiling_);
  in_place_ = is_in_place(problem, tiling_, count, reads);
  require(in_place_ || dense_stride_ == 0, "the mask isn't made of whole blocks of ", tiling_.height, "x",
          tiling_.width);
  needs_tiles_ = !in_place_ || reads == Reads::packed;
  const int64_t bytes = in_place_ ? 0 : packed_bytes(problem, tiling_, count);
  require_modest(problem, "the packed blocks", static_cast<double>(bytes));
  packed_ = planner.reserve(bytes);
  planner.note(count.entries, " entries in ", count.tiles, " blocks of ", tiling_.height, "x", tiling_.width,
               in_place_ ? ", read where they lie" : ", packed at each call");
}

const TilesView& BlockPlan::blocks(const Context& context, const Call& call) const {
  return Tiles::of(context, call.prepared<Pattern>("W"), tiling_).view;
}

void BlockPlan::prepare(const Context& context, const Call& call) const {
  if (needs_tiles_) blocks(context, call);
  remainder_.prepare(context, call);
}

GemmCall BlockPlan::start(const Context& context, const Call& call) const {
  GemmCall bound = remainder_.run(context, call);
  if (dense_stride_ > 0) {
    bound.b = {call["weight"].data, bound.a.dtype, dense_stride_, 1};
    return bound;
  }
  bound.b = {in_place_ ? call["W_values"].data : context.scratch(packed_), bound.a.dtype, tiling_.width, 1};
  if (!in_place_) pack_tiles(context, call["W_values"], blocks(context, call), bound.b.data);
  return bound;
}

}  // namespace opsmith::sparse
