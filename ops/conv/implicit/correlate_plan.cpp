#include "correlate_plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "../../common/cost_models.h"
#include "../../common/occupancy.h"

namespace opsmith::conv::implicit {
namespace {

constexpr int kWidestSlab = 256;
constexpr int kMostParts = 2048;
constexpr int64_t kFreeWorkspace = int64_t{32} << 20;

/// The groups as the kernel sees them.
struct Bundles {
  explicit Bundles(const Convolution& conv)
      : channels(static_cast<int>(conv.in_channels / conv.groups)),
        filters(static_cast<int>(conv.out_channels / conv.groups)) {
    if (can_bundle(conv)) mask = channels - 1, channels = filters = 8;
    count = static_cast<int>(ceil_div(conv.in_channels, channels));
  }

  int channels, filters, count;
  int mask = -1;
};

Sides sizes_of(const Convolution& conv) {
  Sides sizes{};
  std::ranges::transform(axes_of(conv), sizes.begin(),
                         [](const Axis& axis) { return static_cast<int>(axis.out); });
  return sizes;
}

Cost cost_of(const Problem& problem, const Convolution& conv, const CorrelationTiling& t,
             const CorrelationSchedule& schedule, int resident) {
  const Correlation& p = schedule.fixed;
  const int threads = schedule.threads();
  const Traffic x(p.x, p.x_slab, threads), dy(p.dy, p.dy_slab, threads);
  const bool is_float = conv.dtype == DType::float32;
  const bool splits = splits_floats(problem, conv);
  const double rows = rows_for(t.columns, is_float);
  const double steps = p.dy.pixels / (is_float ? 8.0 : 16.0);
  const double loads = 4 * rows + 2 * t.columns;
  const double summing = steps * (6 + (is_float ? loads * (splits ? 7 : 5) : 2 * (rows + t.columns)) +
                                  rows * t.columns * (splits ? 7 : 1));
  const double results = 1.0 * t.groups * p.filters.value() * p.row_length.value();
  const double ending = 300 + rows * (40 + 30 * t.columns) +
                        std::ceil(t.groups * p.filters.value() * 32.0 / threads) *
                            (30 + 20 * std::ceil(p.row_length.value() / 32.0));
  const auto warps = static_cast<double>(schedule.warps);

  const double tiles = p.tiles.run;
  const double staging =
      x.instructions + dy.instructions + 30 + (x.locating + 2.5 * dy.locating) * locatings(p.tiles) / tiles;
  const double alone = 4 * ending + 900 + tiles * (4 * (staging + summing) + 900 * (x.trips + dy.trips));
  const auto on_sm =
      static_cast<double>(ceil_div(int64_t{p.slabs.value()} * schedule.parts, problem.gpu().multiprocessors));
  const double conflicts = !is_float && conv.width.stride % 2 == 0 ? 1.8 : 1;
  static const CostModels kModels("implicit_grad_weight",
                                  {{"half", "tf32", "split"}, {"copied", "gathered"}});
  Cost cost{
      .model = kModels({is_float + splits, p.x_slab.sharing.by_warps}),
      .serial_clocks = 2 * (staging + summing + ending * std::ceil(on_sm / resident)),
      .bytes = problem.bytes(),
      .cached_bytes = on_sm * (tiles * (x.bytes + dy.bytes) + 4 * results),
      .math_clocks = on_sm * tiles * warps * steps * rows * t.columns * (splits ? 4.5 : 1.5),
      .issue_clocks = on_sm * (threads / 32.0 * (ending + tiles * staging) + tiles * warps * summing) / 4,
      .shared_clocks =
          on_sm * tiles * (warps * steps * (1 + loads) * conflicts + x.shared_clocks + dy.shared_clocks),
      .latency_clocks = std::ceil(on_sm / resident) * alone};
  if (schedule.parts == 1) return cost;
  cost.trips = std::ceil(schedule.parts / 128.0);
  return cost.add_pass(4.0 * schedule.parts * static_cast<double>(p.out_elements));
}

/// Tilings that lack only their tile and parts.
std::vector<CorrelationTiling> slabs_of(const Convolution& conv) {
  const Bundles bundles(conv);
  std::vector<CorrelationTiling> found;
  for (const int most_channels : {8, 16, 32, 64}) {
    for (const int most_filters : {16, 32, 64, 128}) {
      const int channels = even_part(bundles.channels, most_channels, 8);
      const int filters = even_part(bundles.filters, most_filters, 8);
      const bool is_whole = channels >= bundles.channels && filters >= bundles.filters;
      const int groups = is_whole ? even_part(bundles.count, most_channels / channels) : 1;
      const auto is_same = [&](const CorrelationTiling& t) {
        return t.groups == groups && t.channels == channels && t.filters == filters;
      };
      if (std::ranges::none_of(found, is_same))
        found.push_back({.groups = groups,
                         .channels = channels,
                         .filters = filters,
                         .columns = even_part(filters / 8, 4)});
    }
  }
  return found;
}

}  // namespace

CorrelationTiling CorrelationTiling::from(const Config& config, const Convolution& conv) {
  const CorrelationTiling t{.tile = tile_from(config, sizes_of(conv)),
                            .groups = setting(config, "groups", kMaxWarps),
                            .channels = setting(config, "channels", kWidestSlab),
                            .filters = setting(config, "filters", kWidestSlab),
                            .columns = setting(config, "columns", 4),
                            .parts = setting(config, "parts", kMostParts)};
  const Bundles bundles(conv);
  const bool is_whole =
      t.channels == round_up(bundles.channels, 8) && t.filters == round_up(bundles.filters, 8);
  require((t.channels | t.filters) % 8 == 0 && (is_whole || (t.groups == 1 && bundles.mask < 0)),
          "the slab of ", config.text(), " doesn't suit these groups");
  return t;
}

Config CorrelationTiling::config() const {
  return config_of(tile)
      .add("groups", groups)
      .add("channels", channels)
      .add("filters", filters)
      .add("columns", columns)
      .add("parts", parts);
}

CorrelationSchedule::CorrelationSchedule(const Convolution& conv, const CorrelationTiling& t) {
  Correlation& p = fixed;
  const Bundles bundles(conv);
  const bool is_float = conv.dtype == DType::float32;
  p.x = windows_of(conv, t.tile);
  p.dy = region_of(conv.y, t.tile, t.tile, {}, 16);
  p.octets = FastDivmod(t.channels / 8);
  p.row_tiles = FastDivmod(ceil_div(conv.depth.taps * conv.height.taps * conv.width.taps * p.octets.value(),
                                    2 * rows_for(t.columns, is_float)));
  p.column_tiles = FastDivmod(ceil_div(t.filters, 8 * t.columns));
  warps = int64_t{t.groups} * p.row_tiles.value() * p.column_tiles.value();
  // A read takes 16 bytes of each of eight pixels, or 32 of four for float32.
  p.x_slab = slab_of(conv.x, bundles.channels, t.groups, t.channels,
                     is_float && conv.width.stride % 2 == 1 ? 32 : 16, threads());
  p.dy_slab = slab_of(conv.y, bundles.filters, t.groups, t.filters, is_float ? 32 : 16, threads());
  const Sides pitches = pitches_of(p.x, p.x_slab.pitch);
  Sides taps{};
  for (int i = 0; const Axis& axis : axes_of(conv)) {
    taps[i] = static_cast<int>(axis.taps);
    p.x_steps[i] = pitches[i] * static_cast<int>(axis.stride);
    p.tap_steps[i] = pitches[i] * static_cast<int>(axis.dilation);
    ++i;
  }
  p.tile = box_of(t.tile);
  p.tiles = tiles_covering(sizes_of(conv), t.tile, t.parts);
  p.taps = box_of(taps);
  parts = p.tiles.blocks();

  p.group_mask = bundles.mask;
  p.group_channels = static_cast<int>(conv.weight.shape[1]);
  p.channel_slabs = FastDivmod(ceil_div(bundles.channels, t.channels));
  p.filter_slabs = FastDivmod(ceil_div(bundles.filters, t.filters));
  p.slabs = FastDivmod(ceil_div(bundles.count, t.groups) * p.channel_slabs.value() * p.filter_slabs.value());

  const int kept = std::min(t.channels, p.group_channels);
  p.has_parts = parts > 1;
  p.out_elements = conv.weight.numel();
  p.channels_last = conv.weight.is_packed(Format::channels_last);
  p.filters = FastDivmod(std::min(t.filters, bundles.filters));
  p.row_length = FastDivmod(int64_t{kept} * p.taps.count());
  p.inner_length = FastDivmod(p.channels_last ? kept : p.taps.count());

  SharedMemory memory;
  p.x.table = memory.take(4 * int64_t{p.x.pixels});
  p.dy.table = memory.take(4 * int64_t{p.dy.pixels});
  p.first_stage = memory.take(int64_t{p.x.pixels} * p.x_slab.pitch);
  p.dy_offset = memory.take(int64_t{p.dy.pixels} * p.dy_slab.pitch) - p.first_stage;
  p.rows_offset = memory.take(4 * int64_t{p.dy.pixels}) - p.first_stage;
  p.stage_bytes = static_cast<int>(memory.bytes()) - p.first_stage;
  if (p.tiles.run > 1) memory.take(p.stage_bytes);
  shared_bytes =
      std::max(memory.bytes(), 4 * int64_t{t.groups} * p.filters.value() * (p.row_length.value() | 1));
}

void offer_correlation_tilings(const Problem& problem, Offers& offers) {
  const Convolution given(problem);
  const Needs needs = needs_of(given);
  const Convolution conv = needs.inner(given, problem);
  const Cost copies = needs.with_passes({}, given, problem);
  const Gpu& gpu = problem.gpu();
  const int64_t affordable =
      (kFreeWorkspace + static_cast<int64_t>(problem.bytes())) / (4 * conv.weight.numel());
  const std::vector<CorrelationTiling> slabs = slabs_of(conv);
  Shortlist best(offers);
  const auto consider = [&](CorrelationTiling t) {
    t.parts = 1;
    const CorrelationSchedule alone(conv, t);
    if (alone.warps > kMaxWarps) return;
    int last = 0;
    for (const double on_sm : {0.0, 0.5, 1.0, 2.0, 3.0, 4.0}) {
      const auto filling = static_cast<int64_t>(on_sm * gpu.multiprocessors / alone.fixed.slabs.value());
      t.parts = even_part(alone.fixed.tiles.count,
                          std::max<int64_t>(std::min({filling, affordable, int64_t{kMostParts}}), 1));
      if (t.parts == std::exchange(last, t.parts)) continue;
      const CorrelationSchedule schedule(conv, t);
      if (!schedule.fits(gpu)) continue;
      const int registers = t.columns == 1 && is_half(conv.dtype) ? 80 : 128;
      Cost cost = cost_of(problem, conv, t, schedule,
                          resident_blocks(gpu, schedule.threads(), registers, schedule.shared_bytes));
      cost.passes += copies.passes;
      cost.pass_bytes += copies.pass_bytes;
      best.consider(t, cost);
    }
  };
  for (const int pixels : {32, 64, 128, 256, 512}) {
    for (const Sides& tile : tiles_of(sizes_of(conv), pixels)) {
      for (CorrelationTiling t : slabs) {
        t.tile = tile;
        consider(t);
      }
    }
  }
  best.offer(offers);
}

}  // namespace opsmith::conv::implicit
