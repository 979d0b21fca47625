#include "filter_plan.h"

#include <algorithm>
#include <numeric>

#include "../../common/occupancy.h"

namespace opsmith::conv::implicit {
namespace {

constexpr int kWidestSlab = 256;

/// The taps of one phase along one axis. Tap `first + j · tap_step` reads at `offset + j · source_step`.
struct Taps {
  int first = 0, count = 0, offset = 0;
};

/// How one axis of a tile reads the source.
struct Reach {
  Reach(const Axis& axis, bool forward) {
    const auto [taps, stride, dilation, padding] =
        std::array{static_cast<int>(axis.taps), static_cast<int>(axis.stride),
                   static_cast<int>(axis.dilation), static_cast<int>(axis.padding)};
    if (forward) {
      phases[0] = {0, taps, -padding};
      pixel_step = stride;
      source_step = dilation;
      lowest = -padding;
      highest = lowest + (taps - 1) * dilation;
      return;
    }
    phase_count = stride;
    tap_step = stride / std::gcd(stride, dilation);
    source_step = -dilation * tap_step / stride;
    for (int tap = taps - 1; tap >= 0; --tap) {
      const int phase = ((tap * dilation - padding) % stride + stride) % stride;
      const int offset = (phase + padding - tap * dilation) / stride;
      phases[phase] = {tap, phases[phase].count + 1, offset};
      lowest = std::min(lowest, offset);
      highest = std::max(highest, offset);
    }
  }

  Taps phases[kMaxPhases];
  int phase_count = 1, pixel_step = 1, tap_step = 1, source_step;
  int lowest = INT32_MAX, highest = INT32_MIN;
};

using Reaches = std::array<Reach, 4>;

Reaches reaches_of(const Convolution& conv) {
  const bool forward = conv.direction == Direction::forward;
  const auto axes = axes_of(conv);
  return {{{axes[0], forward}, {axes[1], forward}, {axes[2], forward}, {axes[3], forward}}};
}

void place_regions(Filtering& p, const Convolution& conv, const Reaches& reaches, const Sides& tile) {
  Sides extents{}, steps{}, offsets{}, made{};
  for (int i = 0; i < 4; ++i) {
    extents[i] = (tile[i] - 1) * reaches[i].pixel_step + reaches[i].highest - reaches[i].lowest + 1;
    steps[i] = tile[i] * reaches[i].pixel_step;
    offsets[i] = reaches[i].lowest;
    made[i] = tile[i] * reaches[i].phase_count;
  }
  const bool forward = conv.direction == Direction::forward;
  p.source = region_of(forward ? conv.x : conv.y, extents, steps, offsets);
  p.target = region_of(conv.result(), made, made);
  p.tile = box_of(tile);
}

/// `steps_for` gives the steps of the kernel's loop that so many taps take.
template <class Steps>
void list_phases(Filtering& p, const Convolution& conv, const Reaches& reaches, const Steps& steps_for) {
  const Sides source = pitches_of(p.source, p.slab.pitch);
  const Sides sums = pitches_of(p.target, p.sums_pitch);
  Sides counts{}, weight{};
  for (int i = 0; i < 4; ++i) {
    counts[i] = reaches[i].phase_count;
    weight[i] = i > 0 && conv.weight.shape[i + 1] > 1 ? static_cast<int>(conv.weight.strides[i + 1]) : 0;
    p.source_steps[i] = source[i] * reaches[i].pixel_step;
    p.tap_steps[i] = source[i] * reaches[i].source_step;
    p.sums_steps[i] = sums[i] * counts[i];
    p.weight_steps[i] = weight[i] * reaches[i].tap_step;
  }
  const Box phases = box_of(counts);
  int steps = 0;
  for (p.phase_count = 0; p.phase_count < phases.count(); ++p.phase_count) {
    Phase& phase = p.phases[p.phase_count];
    int place[4];
    phases.split(p.phase_count, place);
    for (int i = 0; i < 4; ++i) {
      const Taps& taps = reaches[i].phases[place[i]];
      counts[i] = taps.count;
      phase.weight_offset += taps.first * weight[i];
      phase.source_offset += taps.count > 0 ? (taps.offset - reaches[i].lowest) * source[i] : 0;
      phase.sums_offset += place[i] * sums[i];
    }
    phase.taps = box_of(counts);
    phase.first_step = steps;
    steps += phase.steps = steps_for(counts[1] * counts[2] * counts[3]);
  }
  p.steps = FastDivmod(steps);
}

}  // namespace

Groups::Groups(const Convolution& conv) {
  const bool forward = conv.direction == Direction::forward;
  count = static_cast<int>(conv.groups);
  channels = static_cast<int>(forward ? conv.in_channels : conv.out_channels) / count;
  filters = static_cast<int>(forward ? conv.out_channels : conv.in_channels) / count;
  if (!is_half(conv.dtype) || !can_bundle(conv)) return;
  bundled = channels;
  channels = filters = 8;
  count = static_cast<int>(ceil_div(conv.in_channels, 8));
}

bool is_depthwise(const Convolution& conv) {
  return conv.groups == conv.in_channels && conv.groups == conv.out_channels;
}

Sides tiled_sizes(const Convolution& conv) {
  Sides sizes{};
  int64_t phases = 1;
  for (int i = 0; const Axis& axis : axes_of(conv)) {
    const bool forward = conv.direction == Direction::forward;
    sizes[i++] = static_cast<int>(forward ? axis.out : ceil_div(axis.in, axis.stride));
    phases *= forward ? 1 : axis.stride;
  }
  require(phases <= kMaxPhases, "the strides multiply to ", phases, ", which is over ", kMaxPhases);
  return sizes;
}

FilterTiling FilterTiling::from(const Config& config, const Convolution& conv) {
  const FilterTiling t{.tile = tile_from(config, tiled_sizes(conv)),
                       .groups = setting(config, "groups", 64),
                       .channels = setting(config, "channels", kWidestSlab),
                       .filters = setting(config, "filters", kWidestSlab),
                       .columns = config["columns"] == 0 ? 0 : setting(config, "columns", 4),
                       .packs = config["packs"] != 0};
  const Groups groups(conv);
  const bool is_whole = t.filters == groups.filters && t.channels >= groups.channels;
  const bool suits = t.columns == 0   ? is_depthwise(conv) && t.groups == 1 && t.filters == t.channels
                     : groups.bundled ? is_whole && t.columns == 1
                                      : is_whole || t.groups == 1;
  require(suits && t.channels * size_of(conv.dtype) % kUnitBytes == 0, "the slab of ", config.text(),
          " doesn't suit these groups");
  return t;
}

Config FilterTiling::config() const {
  return config_of(tile)
      .add("groups", groups)
      .add("channels", channels)
      .add("filters", filters)
      .add("columns", columns)
      .add("packs", packs);
}

FilterSchedule::FilterSchedule(const Problem& problem, const Convolution& conv, const FilterTiling& t) {
  Filtering& p = fixed;
  const bool forward = conv.direction == Direction::forward;
  const bool has_mma = t.columns > 0;
  const Operand& source = forward ? conv.x : conv.y;
  const Operand& target = conv.result();
  const Reaches reaches = reaches_of(conv);
  place_regions(p, conv, reaches, t.tile);

  p.target_channels = static_cast<int>(target.shape[1]);
  const Groups groups = has_mma ? Groups(conv) : Groups(conv, t.channels);
  p.groups = groups.count;
  p.filters = t.filters;
  p.group_filters = groups.filters;
  p.bundled = groups.bundled;
  p.slab = slab_of(source, groups.channels, t.groups, t.channels, kUnitBytes, kThreads);
  const auto stride = [&](int dimension) {
    return conv.weight.shape[dimension] > 1 ? static_cast<int>(conv.weight.strides[dimension]) : 0;
  };
  p.group_stride = stride(0) * static_cast<int>(conv.out_channels / conv.groups);
  p.filter_stride = stride(forward || !has_mma ? 0 : 1);
  p.channel_stride = stride(forward ? 1 : 0);
  p.filter_slabs = FastDivmod(ceil_div(p.group_filters, t.filters));
  p.slabs = FastDivmod(ceil_div(p.groups, t.groups) * p.filter_slabs.value());
  p.chunks = FastDivmod(ceil_div(groups.channels, t.channels));

  const int size = size_of(conv.dtype);
  const int made = t.groups * t.filters;
  const int starts = (target.alignment | (conv.residual ? conv.residual.alignment : 0)) / size |
                     p.target_channels | (p.slabs.value() > 1 ? made : 0) |
                     (t.groups == 1 && p.groups > 1 ? p.group_filters : 0);
  const bool stores_vectors = p.target.channel_stride == 1 && starts % 4 == 0;
  p.quads = FastDivmod(ceil_div(made, 4));
  p.store_sharing =
      sharing_of(!stores_vectors || made > 4 * kThreads, static_cast<int>(p.quads.value()), kThreads);
  const int sums_unit = stores_vectors && has_mma ? 32 : 16;
  p.sums_pitch = static_cast<int>(ceil_div(4 * made, sums_unit) | 1) * sums_unit;
  list_phases(p, conv, reaches, [&](int taps) {
    return has_mma ? static_cast<int>(ceil_div(int64_t{taps} * p.slab.group_units.value(), 2)) : taps;
  });
  p.padded_pixels = static_cast<int>(round_up(p.tile.count(), has_mma ? kWarpPixels : kThreadPixels));
  if (has_mma) {
    // The warps are divided between pixels and columns so that the busiest has the fewest turns.
    const int rows = p.padded_pixels / kWarpPixels;
    p.tile_columns = FastDivmod(t.columns);
    p.column_tiles = FastDivmod(ceil_div(t.filters, 8 * t.columns));
    const auto turns = [&](int down) {
      return ceil_div(rows, down) * ceil_div(t.groups * p.column_tiles.value(), kThreads / 32 / down);
    };
    p.down = FastDivmod(std::ranges::min({8, 4, 2, 1}, {}, turns));
  }
  const int64_t pieces = int64_t{p.steps.value()} *
                         (has_mma ? 32 * t.columns * p.column_tiles.value() * t.groups : 2 * p.quads.value());
  p.packed_pieces = FastDivmod(std::min<int64_t>(pieces, INT32_MAX));
  p.activation = conv.activation;
  p.bias_stride = conv.bias ? conv.bias.strides[1] : 0;

  SharedMemory memory;
  p.patch = memory.take(int64_t{p.source.pixels} * p.slab.pitch);
  p.weights = memory.take(pieces * sizeof(uint2));
  p.sums = memory.take(int64_t{p.target.pixels} * p.sums_pitch);
  p.source.table = memory.take(4 * int64_t{p.source.pixels});
  p.target.table = memory.take(4 * int64_t{p.target.pixels});
  p.step_table = memory.take(8 * int64_t{p.steps.value()});
  p.pixel_table = memory.take(8 * int64_t{p.padded_pixels});
  p.channel_table = memory.take(3 * 16 * int64_t{p.quads.value()});
  shared_bytes = memory.bytes();

  resident = resident_blocks(problem.gpu(), kThreads,
                             splits_floats(problem, conv) && t.columns > 1 ? 128 : 80, shared_bytes);
  const int64_t at_once =
      std::max<int64_t>(int64_t{resident} * problem.gpu().multiprocessors / p.slabs.value(), 1);
  p.tiles = tiles_covering(tiled_sizes(conv), t.tile, at_once);
  blocks = int64_t{p.tiles.blocks()} * p.slabs.value();
}

}  // namespace opsmith::conv::implicit
