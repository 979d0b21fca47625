#include "depthwise.h"

#include <algorithm>

namespace opsmith::conv::depthwise {
namespace {

constexpr int kMinChannels = 8;  // fewer leave most of each memory transaction unused
constexpr int kMaxSegments = 32;
constexpr int kMinSegmentRows = 3;

/// The channels for a block that leave the fewest threads idle. Each is a whole number of memory sectors.
int lanes_for(int64_t channels) {
  if (channels < 16) return kMinChannels;
  return round_up(channels, 32) > round_up(channels, 16) ? 16 : 32;
}

}  // namespace

Tiling::Tiling(const Convolution& conv, const Config& config, int64_t rows, int64_t strips)
    : lanes(lanes_for(conv.groups)),
      channel_blocks(ceil_div(conv.groups, lanes)),
      strip_blocks(ceil_div(conv.batch * strips, kThreads / lanes)),
      // Even, so that every segment of an upsampled image starts in the same phase.
      segment_rows(round_up(ceil_div(rows, std::clamp<int64_t>(config["segments"], 1, kMaxSegments)), 2)),
      segments(ceil_div(rows, segment_rows)) {}

void require_depthwise(const Convolution& conv) {
  require(is_half(conv.dtype) || conv.dtype == DType::float32, "dtype is ", conv.dtype,
          ", not float16, bfloat16 or float32");
  conv.require_plain_images();
  require(conv.groups == conv.in_channels && conv.groups == conv.out_channels, conv.groups, " groups from ",
          conv.in_channels, " to ", conv.out_channels, " channels aren't depthwise");
  require(conv.groups >= kMinChannels, "it needs at least ", kMinChannels, " channels, not ", conv.groups);
  const int64_t taps = conv.width.taps;
  require(conv.height.taps == taps && taps >= kMinTaps && taps <= kMaxTaps, "the filter is ",
          conv.height.taps, "×", taps, ", not a square from ", kMinTaps, " to ", kMaxTaps);
  require(conv.height.stride == conv.width.stride && conv.width.stride <= 2, "stride is ",
          Dims{conv.height.stride, conv.width.stride}, ", not 1 or 2 on both axes");
}

void offer_segments(const Problem& problem, Offers& offers, int64_t rows, int64_t strips, int64_t halo) {
  const Convolution conv(problem);
  const int64_t threads = conv.batch * strips * conv.groups;
  require(threads < INT32_MAX / kMaxSegments, threads, " strips are too many for its 32-bit indices");

  constexpr double kFlopsPerSecond = 42e12;
  constexpr int kSetupRows = 1;
  // Large filters are bound by FMAs, and small ones need more threads to hide their loads.
  const double full = problem.gpu().multiprocessors * (conv.width.taps >= 5 ? 260.0 : 768.0);
  const char* model = conv.direction == Direction::grad_weight ? "depthwise.grad_weight" : "depthwise";
  for (int segments = 1; segments <= kMaxSegments; segments *= 2) {
    const double filled = std::min(1.0, static_cast<double>(threads) * segments / full);
    const double work =
        (1 + static_cast<double>((segments - 1) * (halo + kSetupRows)) / static_cast<double>(rows) / 2) /
        filled;
    Cost cost = cost_at(model, problem, kFlopsPerSecond / work);
    cost.trips = static_cast<double>(ceil_div(rows, segments) + halo) / 2;
    offers.add({{"segments", segments}}, kNeeds.with_passes(cost, conv, problem));
    if (rows < 2 * segments * kMinSegmentRows || static_cast<double>(threads) * segments > 4 * full) break;
  }
}

}  // namespace opsmith::conv::depthwise
