// Which tilings of a convolution or its input's gradient are worth offering. Their costs come from counts of
// the instructions in the kernel's loops.
#include <algorithm>
#include <cmath>

#include "../../common/cost_models.h"
#include "filter_plan.h"

namespace opsmith::conv::implicit {
namespace {

constexpr double kWarps = kThreads / 32.0;

/// What a block takes to filter one chunk of a tile.
struct Work {
  double busiest, instructions;  ///< of one warp, and of them all
  double shared_clocks, math_clocks;
};

Work work_of(const Problem& problem, const Convolution& conv, const FilterTiling& t, const Filtering& p) {
  const double steps = p.steps.value();
  if (t.columns == 0) {
    const double tasks = 1.0 * p.padded_pixels / kThreadPixels * p.quads.value();
    const double each = 25 + 30 * p.phase_count + steps * (is_half(conv.dtype) ? 50 : 32);
    return {std::ceil(tasks / kThreads) * each, std::ceil(tasks / 32) * each,
            tasks / 32 * (steps * (4 + 4 * size_of(conv.dtype)) + 16 * p.phase_count), 0};
  }
  const int rows = p.padded_pixels / kWarpPixels;
  const int columns = t.groups * static_cast<int>(p.column_tiles.value());
  const auto turns =
      static_cast<double>(ceil_div(rows, p.down.value()) * ceil_div(columns, kThreads / 32 / p.down.value()));
  const bool splits = splits_floats(problem, conv);
  const double converting = is_half(conv.dtype) ? 0 : (splits ? 5 : 3) * (8 + 2 * t.columns);
  const double depositing = t.columns * (p.chunks.value() > 1 || t.filters % 2 ? 28 : 8);
  const double each =
      p.phase_count * (45 + depositing) + steps * (8 + converting + t.columns * (splits ? 15 : 3));
  const double conflicts = conv.direction == Direction::forward && conv.width.stride % 2 == 0 ? 2 : 1.15;
  const double tasks = rows * columns;
  return {turns * each, tasks * each,
          tasks * (steps * (1 + 8 * conflicts + 2 * t.columns) + p.phase_count * depositing),
          tasks * steps * t.columns * (splits ? 9 : 3)};
}

Cost cost_of(const Problem& problem, const Convolution& conv, const FilterTiling& t,
             const FilterSchedule& schedule) {
  const Filtering& p = schedule.fixed;
  const Work work = work_of(problem, conv, t, p);
  const Traffic source(p.source, p.slab, kThreads);
  const double chunks = p.chunks.value();
  const double pieces = p.packed_pieces.value();
  const double packing = std::ceil(pieces / kThreads) * (t.packs ? 4 : 150);
  const double packing_trips = t.packs ? 0 : std::ceil(pieces / kThreads / 3);
  const double results = 1.0 * p.target.pixels * p.quads.value();
  const double storing = 80 + std::ceil(results / kThreads) *
                                  ((!p.store_sharing.by_warps ? 13 : 26) + (conv.has_epilogue() ? 35 : 0));
  const double row_bytes = 1.0 * size_of(conv.dtype) *
                           (!p.store_sharing.by_warps ? t.groups * t.filters : p.target.box.sides[3].value());
  const double stored_bytes =
      4 * results * size_of(conv.dtype) * (std::fmod(row_bytes, 32) == 0 ? 1 : 1 + 30 / row_bytes);

  const double tiles = p.tiles.run;
  const double stagings = chunks > 1 ? tiles * chunks : 1;
  const double locating =
      locatings(p.tiles) * (source.locating + 50 + 36 * std::ceil(1.0 * p.target.pixels / kThreads));
  const double around =
      300 + locating + stagings * packing + tiles * (chunks * source.instructions + storing);
  const double trips = stagings * packing_trips + tiles * chunks * (1 + source.trips);
  const double alone = 4 * (around + tiles * chunks * work.busiest) + 900 * trips;
  const auto on_sm = static_cast<double>(ceil_div(schedule.blocks, problem.gpu().multiprocessors));
  const bool gathers = p.slab.sharing.by_warps;
  static const CostModels kModels(
      "implicit", {{"fma", "half", "tf32", "split"}, {"copied", "gathered"}, {"one_tile", "tiles"}});
  const int math = t.columns == 0 ? 0 : is_half(conv.dtype) ? 1 : 2 + splits_floats(problem, conv);
  Cost cost{
      .model = kModels({math, gathers, tiles > 1}),
      .serial_clocks = alone / tiles / chunks / 2,
      .bytes = problem.bytes(),
      .cached_bytes = on_sm * (stagings * pieces * 8 * (t.packs ? 1 : 3) +
                               tiles * (chunks * source.bytes + stored_bytes)),
      .math_clocks = on_sm * tiles * chunks * work.math_clocks,
      .issue_clocks = on_sm * (kWarps * around + tiles * chunks * work.instructions) / 4,
      .shared_clocks = on_sm * tiles * (chunks * (work.shared_clocks + source.shared_clocks) + results / 4),
      .latency_clocks = std::ceil(on_sm / schedule.resident) * alone};
  return t.packs ? cost.add_pass(32 * static_cast<double>(schedule.packed_pieces())) : cost;
}

/// Tilings that lack only their tile.
std::vector<FilterTiling> slabs_of(const Convolution& conv) {
  const Groups all(conv);
  const int size = size_of(conv.dtype);
  std::vector<FilterTiling> found;
  const auto add = [&](int groups, int width, int made, int columns) {
    for (const FilterTiling& other : found) {
      if (other.groups == groups && other.channels == width && other.filters == made &&
          other.columns == columns)
        return;
    }
    found.push_back(
        {.groups = groups, .channels = width, .filters = made, .columns = columns, .packs = false});
    if (columns > 0)
      found.push_back(
          {.groups = groups, .channels = width, .filters = made, .columns = columns, .packs = true});
  };
  for (const int bytes : {32, 64, 128, 256}) {
    if (is_depthwise(conv)) {
      const int width = even_part(conv.groups, bytes / size, kUnitBytes / size);
      add(1, width, width, 0);
      if (!all.bundled) continue;
    }
    const int width = even_part(all.channels, bytes / size, kUnitBytes / size);
    for (const int most : {16, 32, 64, 128}) {
      const int made = all.filters <= most ? all.filters : even_part(all.filters, most, 8);
      const int fitting = std::min(bytes / size / width, 128 / made);
      const int groups = made == all.filters && fitting > 1
                             ? even_part(all.count, fitting, all.count > 1 && fitting % 2 == 0 ? 2 : 1)
                             : 1;
      for (const int widest : {2, 4}) add(groups, width, made, even_part(ceil_div(made, 8), widest));
    }
  }
  return found;
}

}  // namespace

void offer_filter_tilings(const Problem& problem, Offers& offers) {
  const Convolution given(problem);
  const Needs needs = needs_of(given);
  const Convolution conv = needs.inner(given, problem);
  const Cost copies = needs.with_passes({}, given, problem);
  const Sides sizes = tiled_sizes(conv);
  const std::vector<FilterTiling> slabs = slabs_of(conv);
  Shortlist best(offers);
  for (const int pixels : {32, 64, 128, 256, 512}) {
    for (const Sides& tile : tiles_of(sizes, pixels)) {
      for (FilterTiling t : slabs) {
        t.tile = tile;
        const FilterSchedule schedule(problem, conv, t);
        if (schedule.shared_bytes > problem.gpu().shared_memory_per_block ||
            schedule.packed_pieces() > INT32_MAX)
          continue;
        Cost cost = cost_of(problem, conv, t, schedule);
        cost.passes += copies.passes;
        cost.pass_bytes += copies.pass_bytes;
        best.consider(t, cost);
      }
    }
  }
  best.offer(offers);
}

}  // namespace opsmith::conv::implicit
