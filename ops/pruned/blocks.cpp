#include "blocks.h"

#include "estimate.h"
#include "passes/passes.h"

namespace opsmith::sparse {
namespace {

const TileCount& count_of(const Problem& problem, const Context& context, Cut cut) {
  return TileCount::of(context, problem.prepared<Pattern>("W"), cut);
}

int64_t packed_bytes(const Problem& problem, Cut cut, const TileCount& count) {
  return count.tiles * cut.area() * size_of(problem["x"].dtype);
}

bool is_in_place(const Problem& problem, Cut cut, const TileCount& count, BlockPlan::Reads reads) {
  const Layout& values = problem["W_values"];
  const bool all_full = count.entries == (count.tiles - count.empty_bands) * cut.area();
  return reads == BlockPlan::Reads::in_place && all_full && count.entries == values.numel() &&
         count.entries > 0 && values.contiguous() && values.alignment == 16;
}

void remove_blocks(Entries& entries, const Config& settings) { remove_tiles(entries, Cut::from(settings)); }

}  // namespace

std::vector<BlockPlan::Choice> BlockPlan::choices(const Problem& problem, const Context& context, int side,
                                                  Reads reads) {
  const auto& pattern = problem.prepared<Pattern>("W");
  require_canonical(pattern);
  std::vector<Choice> found;
  for (const int least : {1, side * side / kBreakEven}) {
    const Cut cut{side, side, least};
    const TileCount& count = count_of(problem, context, cut);
    const int64_t left = pattern.nnz() - count.entries;
    if (least > 1 && (left == 0 || count.entries == 0)) continue;
    const double packing = is_in_place(problem, cut, count, reads)
                               ? 0
                               : estimate::pass(2.0 * static_cast<double>(packed_bytes(problem, cut, count)));
    if (const auto rest = Remainder::seconds(problem, left))
      found.push_back({cut, count.tiles, packing + *rest});
  }
  return found;
}

BlockPlan::BlockPlan(const Problem& problem, Planner& planner, Reads reads)
    : cut_(Cut::from(planner.config())),
      remainder_(problem, planner,
                 problem.prepared<Pattern>("W").nnz() - count_of(problem, planner.context(), cut_).entries,
                 remove_blocks, cut_.config()) {
  require(cut_.height == cut_.width && (cut_.width == 32 || cut_.width == 64), "it has no block of ",
          cut_.height, "x", cut_.width);
  const TileCount& count = count_of(problem, planner.context(), cut_);
  in_place_ = is_in_place(problem, cut_, count, reads);
  const int64_t bytes = in_place_ ? 0 : packed_bytes(problem, cut_, count);
  require_modest(problem, "the packed blocks", static_cast<double>(bytes));
  packed_ = planner.reserve(bytes);
  planner.note(count.entries, " entries in ", count.tiles, " blocks of ", cut_.height, "x", cut_.width,
               in_place_ ? ", read where they lie" : ", packed at each call");
}

const TilesView& BlockPlan::blocks(const Context& context, const Call& call) const {
  return Tiles::of(context, call.prepared<Pattern>("W"), cut_).view;
}

void BlockPlan::prepare(const Context& context, const Call& call) const {
  if (!in_place_) blocks(context, call);
  remainder_.prepare(context, call);
}

GemmCall BlockPlan::start(const Context& context, const Call& call) const {
  GemmCall bound = remainder_.run(context, call);
  bound.b = {in_place_ ? call["W_values"].data : context.scratch(packed_), bound.a.dtype, cut_.width, 1};
  if (!in_place_) pack_tiles(context, call["W_values"], blocks(context, call), bound.b.data);
  return bound;
}

}  // namespace opsmith::sparse
