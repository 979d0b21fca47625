#include "tiles.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace opsmith::conv::implicit {
namespace {

constexpr int64_t kWidestWindow = 128;
constexpr int64_t kMostElements = INT32_MAX / 2;
constexpr int kMostOffers = 64;
constexpr int kLongestSide = 1024;
constexpr const char* kSideNames[] = {"images", "depth", "height", "width"};

Format packed_format(const Operand& tensor) {
  return tensor.format() == Format::either ? Format::channels_last : tensor.format();
}

}  // namespace

Box box_of(const Sides& sides) {
  return {{FastDivmod(sides[0]), FastDivmod(sides[1]), FastDivmod(sides[2]), FastDivmod(sides[3])}};
}

Needs needs_of(const Convolution& conv) {
  require(is_half(conv.dtype) || conv.dtype == DType::float32, "dtype is ", conv.dtype,
          ", not float16, bfloat16 or float32");
  conv.require_terms();
  for (const Axis& axis : axes_of(conv)) {
    require(std::max({axis.stride, axis.padding_after, axis.taps * axis.dilation}) <= kWidestWindow,
            "a filter's reach, a stride or a padding is over ", kWidestWindow);
  }
  for (const Operand* tensor : {&conv.x, &conv.y}) {
    require(std::max(tensor->numel() / conv.batch, tensor->numel() / tensor->shape[1]) <= kMostElements,
            "a tensor of shape ", tensor->shape, " is too large for its 32-bit indices");
  }
  require(conv.weight.numel() <= kMostElements / 32, "the weight's ", conv.weight.numel(),
          " elements are too many");
  return {packed_format(conv.x), packed_format(conv.weight), packed_format(conv.y), 1,
          Needs::Fuses::with_packed_residual};
}

std::vector<Sides> tiles_of(const Sides& sizes, int pixels) {
  std::vector<Sides> found;
  for (const int widest : {8, 16, 32, 128}) {
    for (const int deepest : {1, 4}) {
      Sides tile{};
      const int rows = std::min(sizes[2], 2) * std::min(sizes[1], deepest);
      tile[3] = even_part(sizes[3], rows == 1 ? pixels : std::max(1, std::min(widest, pixels / rows)));
      tile[2] = even_part(sizes[2], std::max(1, pixels / tile[3] / std::min(sizes[1], deepest)));
      tile[1] = even_part(sizes[1], std::max(1, pixels / tile[3] / tile[2]));
      tile[0] = even_part(sizes[0], std::max(1, pixels / tile[3] / tile[2] / tile[1]));
      if (std::ranges::count(found, tile) == 0) found.push_back(tile);
    }
  }
  return found;
}

Tiles tiles_covering(const Sides& sizes, const Sides& tile, int64_t blocks) {
  const auto along = [&](int axis) { return static_cast<int>(ceil_div(sizes[axis], tile[axis])); };
  const Box places = box_of({1, along(1), along(2), along(3)});
  const int count = places.count() * along(0);
  return {places, FastDivmod(along(0)), sizes[0] % tile[0] == 0 ? 0 : along(0) - 1, count,
          static_cast<int>(ceil_div(count, blocks))};
}

int setting(const Config& config, const char* name, int most) {
  require(config[name] >= 1 && config[name] <= most, name, " is ", config[name], ", but must be from 1 to ",
          most);
  return static_cast<int>(config[name]);
}

Sides tile_from(const Config& config, const Sides& sizes) {
  Sides tile{};
  int pixels = 1;
  for (int axis = 0; axis < 4; ++axis)
    pixels *= tile[axis] = std::min(setting(config, kSideNames[axis], kLongestSide / pixels), sizes[axis]);
  return tile;
}

Config config_of(const Sides& tile) {
  Config config;
  for (int axis = 0; axis < 4; ++axis) config.add(kSideNames[axis], tile[axis]);
  return config;
}

Region region_of(const Operand& tensor, const Sides& extents, const Sides& steps, const Sides& offsets,
                 int pixel_multiple) {
  const auto stride = [&](int dimension) {
    return tensor.shape[dimension] > 1 ? static_cast<int>(tensor.strides[dimension]) : 1;
  };
  Region region{.channel_stride = stride(1), .box = box_of(extents)};
  int64_t pixels = 1;
  for (int axis = 0; axis < 4; ++axis) {
    const int dimension = axis == 0 ? 0 : axis + 1;
    region.sizes[axis] = static_cast<int>(tensor.shape[dimension]);
    region.strides[axis] = stride(dimension);
    region.steps[axis] = steps[axis];
    region.offsets[axis] = offsets[axis];
    pixels *= extents[axis];
  }
  // A region that 32 bits can't index is made too large for any shared memory.
  constexpr int64_t kTooMany = 1 << 16;
  if (extents[0] * (tensor.numel() / tensor.shape[0]) > kMostElements) pixels = kTooMany;
  region.pixels = static_cast<int>(round_up(std::min(pixels, kTooMany), pixel_multiple));
  return region;
}

Region windows_of(const Convolution& conv, const Sides& tile) {
  Sides extents{}, steps{}, offsets{};
  for (int i = 0; const Axis& axis : axes_of(conv)) {
    extents[i] = static_cast<int>((tile[i] - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1);
    steps[i] = static_cast<int>(tile[i] * axis.stride);
    offsets[i++] = static_cast<int>(-axis.padding);
  }
  return region_of(conv.x, extents, steps, offsets);
}

Sides pitches_of(const Region& region, int pitch) {
  Sides pitches{0, 0, 0, pitch};
  for (int axis = 3; axis > 0; --axis)
    pitches[axis - 1] =
        static_cast<int>(std::min<int64_t>(int64_t{pitches[axis]} * region.box.sides[axis].value(), 1 << 20));
  return pitches;
}

Sharing sharing_of(bool by_warps, int pieces, int threads) {
  if (!by_warps) return {false, FastDivmod(pieces), threads / pieces};
  const int warps = even_part(pieces, threads / 32);
  return {true, FastDivmod(warps), threads / 32 / warps * 32};
}

Slab slab_of(const Operand& tensor, int group_channels, int groups, int width, int pitch_unit, int threads) {
  const int size = size_of(tensor.dtype);
  const auto channels = static_cast<int>(tensor.shape[1]);
  const int bytes = groups * width * size;
  const bool is_aligned = (tensor.alignment | size * (channels | group_channels)) % kUnitBytes == 0;
  return {.groups = groups,
          .width = width,
          .group_channels = group_channels,
          .all_channels = channels,
          .group_units = FastDivmod(width * size / kUnitBytes),
          .sharing = sharing_of(tensor.strides[1] != 1 || !is_aligned || bytes > threads * kUnitBytes,
                                bytes / kUnitBytes, threads),
          .pitch = static_cast<int>(ceil_div(bytes, pitch_unit) | 1) * pitch_unit};
}

Traffic::Traffic(const Region& region, const Slab& slab, int threads) {
  const double pixels = region.pixels;
  const bool gathers = slab.sharing.by_warps;
  const int slab_bytes = slab.units() * kUnitBytes;
  const double size = 1.0 * slab_bytes / (slab.groups * slab.width);
  const auto pieces = static_cast<double>(ceil_div(slab.units(), slab.sharing.pieces.value()));
  const double rounds = std::ceil(pixels / slab.sharing.pixels / (gathers ? 3 : 1));
  locating = 50 + 36 * std::ceil(pixels / threads);
  instructions = 30 + pieces * (30 + rounds * (gathers ? 40 + 170 / size : 10));
  trips = gathers ? pieces * rounds : 0;
  double inside = pixels;
  for (int axis = 1; axis < 4; ++axis)
    inside *= std::min(1.0, 1.0 * region.sizes[axis] / region.box.sides[axis].value());
  // A run of contiguous bytes that isn't aligned wastes most of a sector.
  const double run = region.channel_stride == 1 ? slab_bytes : size * region.box.sides[3].value();
  const bool is_whole = region.channel_stride == 1
                            ? slab_bytes % 32 == 0
                            : std::cmp_greater_equal(region.box.sides[3].value(), region.sizes[3]);
  bytes = inside * slab_bytes * (is_whole ? 1 : 1 + 30 / run);
  shared_clocks = pixels * slab_bytes / 64 + (gathers ? bytes / 32 : 0);
}

Shortlist::Shortlist(const Offers& offers) : length_(offers.exhaustive() ? kMostOffers : 1) {}

void Shortlist::insert(Entry entry) {
  if (std::ranges::count(entries_, entry.config, &Entry::config) > 0) return;
  entries_.insert(std::ranges::upper_bound(entries_, entry.seconds, {}, &Entry::seconds), std::move(entry));
  if (entries_.size() > length_) entries_.pop_back();
}

void Shortlist::offer(Offers& offers) const {
  require(!entries_.empty(), "no tile fits in shared memory");
  for (const Entry& entry : entries_) offers.add(entry.config, entry.cost);
}

}  // namespace opsmith::conv::implicit
