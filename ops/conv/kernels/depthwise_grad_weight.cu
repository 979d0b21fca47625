// The depthwise weight gradient. A thread accumulates a whole filter over a sliding window of dy's rows.
#include <algorithm>

#include "../depthwise.h"

namespace opsmith::conv::depthwise {
namespace {

/// Past this many blocks for each SM, a block takes several strips in turn, which bounds the partial sums.
constexpr int kMaxBlocksPerSm = 8;

constexpr int read_of(int taps, int stride) { return stride * (kStrip - 1) + taps; }
constexpr int values_of(int taps, int stride) {
  return taps * taps + (ceil_div(taps, stride) + 1) * kStrip + 2 * stride * read_of(taps, stride);
}

struct Correlation {
  const void *x, *dy;
  float* partials;
  int height, width, out_height, out_width, top_padding, left_padding;
  int channels, lanes, channel_blocks, strips, all_strips, strip_step, segment_rows, segments;
};

/// Each step reads `kStride` rows of x and one of dy. Slot `a` of `window` holds the row of dy from `a` steps
/// ago.
template <class T, int kTaps, int kStride>
__device__ void add_strip(const Correlation& c, int channel, int strip, int segment,
                          float (&acc)[kTaps][kTaps]) {
  constexpr int kRead = read_of(kTaps, kStride);
  constexpr int kSlots = (kTaps + kStride - 1) / kStride;

  const int64_t image = strip / c.strips;
  const int top = segment * c.segment_rows;
  const int bottom = min(top + c.segment_rows, c.out_height);
  const int left = strip % c.strips * kStrip;
  const int x_left = kStride * left - c.left_padding;
  const int x_bottom = min(c.height, kStride * (bottom - 1) + kTaps - c.top_padding);
  const int columns = c.out_width - left;
  const uint32_t x_columns = inside<kRead>(x_left, c.width);
  const uint32_t dy_columns = inside<kStrip>(left, c.out_width);
  const T* x = static_cast<const T*>(c.x) + (image * c.height * c.width + x_left) * c.channels + channel;
  const T* dy =
      static_cast<const T*>(c.dy) + (image * c.out_height * c.out_width + left) * c.channels + channel;

  Row<T, kRead> x_rows[kStride];
  Row<T, kStrip> dy_row;
  const auto fetch = [&](int row) {
    dy_row.fetch(dy + int64_t{c.out_width * c.channels} * row, c.channels, row < bottom ? dy_columns : 0);
#pragma unroll
    for (int phase = 0; phase < kStride; ++phase) {
      const int x_row = kStride * row + phase - c.top_padding;
      x_rows[phase].fetch(x + int64_t{c.width * c.channels} * x_row, c.channels,
                          x_row >= 0 && x_row < x_bottom ? x_columns : 0);
    }
  };

  float window[kSlots][kStrip] = {};
  fetch(top);
#pragma unroll 1
  for (int newest = top; kStride * newest - c.top_padding < x_bottom; ++newest) {
#pragma unroll
    for (int i = kSlots * kStrip - 1; i >= kStrip; --i)
      window[i / kStrip][i % kStrip] = window[i / kStrip - 1][i % kStrip];
    dy_row.widen(window[0]);
    float values[kStride][kRead];
#pragma unroll
    for (int phase = 0; phase < kStride; ++phase) x_rows[phase].widen(values[phase]);
    fetch(newest + 1);
    if (kStride * (newest + 1) <= c.top_padding) continue;

    // What lies outside dy is skipped, not taken as 0: that would turn an infinite x into NaN.
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (newest - slot < top || newest - slot >= bottom) continue;
#pragma unroll
      for (int j = 0; j < kStrip; ++j) {
#pragma unroll
        for (int tap = 0; tap < kStride * kTaps; ++tap) {
          const int phase = tap / kTaps;
          const int r = kStride * slot + phase;
          const int s = tap % kTaps;
          if (r < kTaps && j < columns)
            acc[r][s] = fmaf(window[slot][j], values[phase][kStride * j + s], acc[r][s]);
        }
      }
    }
  }
}

template <class T, int kTaps, int kStride>
__global__ void __launch_bounds__(kThreads, blocks_for(values_of(kTaps, kStride)))
    depthwise_grad_weight(const Correlation c) {
  constexpr int kSize = kTaps * kTaps;
  __shared__ float staged[kSize][kThreads];
  const int lane = threadIdx.x % c.lanes;
  const int group = threadIdx.x / c.lanes;
  const int groups = kThreads / c.lanes;
  const int part = blockIdx.x / c.channel_blocks;
  const int channel = blockIdx.x % c.channel_blocks * c.lanes + lane;

  device::pdl_wait();
  float acc[kTaps][kTaps] = {};
  for (int strip = part / c.segments * groups + group; channel < c.channels && strip < c.all_strips;
       strip += c.strip_step)
    add_strip<T, kTaps, kStride>(c, channel, strip, part % c.segments, acc);

#pragma unroll
  for (int tap = 0; tap < kSize; ++tap) staged[tap][threadIdx.x] = acc[tap / kTaps][tap % kTaps];
  __syncthreads();
#pragma unroll 1
  for (int tap = group; channel < c.channels && tap < kSize; tap += groups) {
    float total = 0;
#pragma unroll 4
    for (int thread = lane; thread < kThreads; thread += c.lanes) total += staged[tap][thread];
    c.partials[(int64_t{part} * kSize + tap) * c.channels + channel] = total;
  }
}

int64_t strips_of(const Convolution& conv) { return ceil_div(conv.width.out, kStrip); }

class DepthwiseGradWeight : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_depthwise(conv);
    offer_segments(problem, offers, conv.height.out, strips_of(conv),
                   (conv.height.taps - 1) / conv.height.stride);
  }

  DepthwiseGradWeight(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, kNeeds),
        tiling_(conv(), planner.config(), conv().height.out, strips_of(conv())),
        strip_blocks_(
            std::min<int64_t>(tiling_.strip_blocks, ceil_div(kMaxBlocksPerSm * problem.gpu().multiprocessors,
                                                             tiling_.channel_blocks * tiling_.segments))),
        sums_(conv().weight, strip_blocks_ * tiling_.segments, planner) {}

 private:
  void launch(const Context& context, const Addresses& at) const override {
    const Convolution& c = conv();
    const Correlation correlation{.x = at.x,
                                  .dy = at.y,
                                  .partials = sums_.partials(context),
                                  .height = static_cast<int>(c.height.in),
                                  .width = static_cast<int>(c.width.in),
                                  .out_height = static_cast<int>(c.height.out),
                                  .out_width = static_cast<int>(c.width.out),
                                  .top_padding = static_cast<int>(c.height.padding),
                                  .left_padding = static_cast<int>(c.width.padding),
                                  .channels = static_cast<int>(c.groups),
                                  .lanes = tiling_.lanes,
                                  .channel_blocks = tiling_.channel_blocks,
                                  .strips = static_cast<int>(strips_of(c)),
                                  .all_strips = static_cast<int>(c.batch * strips_of(c)),
                                  .strip_step = strip_blocks_ * kThreads / tiling_.lanes,
                                  .segment_rows = tiling_.segment_rows,
                                  .segments = tiling_.segments};
    visit_variant(c, [&]<class T, int kTaps, int kStride>() {
      device::launch(context, {tiling_.channel_blocks * strip_blocks_ * tiling_.segments, kThreads},
                     depthwise_grad_weight<T, kTaps, kStride>, correlation);
    });

    sums_.run(context, at.weight);
  }

  Tiling tiling_;
  int strip_blocks_;
  PartialSums sums_;
};

const KernelOf<DepthwiseGradWeight> kernel({.name = "cuda.depthwise", .operators = "conv_grad_weight"});

}  // namespace
}  // namespace opsmith::conv::depthwise
