// Depthwise convolution and its input gradient, which is the same filtering, flipped and perhaps upsampled:
//   target[o] = sum of filter[t] * source[n], where up * n + padding = down * o + t.
#include "../depthwise.h"

namespace opsmith::conv::depthwise {
namespace {

constexpr int kMaxLanes = 32;

/// An upsampled strip holds both phases equally often.
constexpr int strip_of(int up) { return up == 1 ? kStrip : 8; }

constexpr int read_of(int taps, int down, int up) { return (down * (strip_of(up) - 1) + taps - 1) / up + 1; }
constexpr int slots_of(int taps, int down) { return ceil_div(taps, down); }

/// One axis. Tiles start at `origin`, which is 0, or -1 if only that lines up with a source position.
struct Span {
  int source, target, padding, origin;
};

struct Filtering {
  const void *source, *filter, *bias, *affine, *residual;
  void* target;
  int64_t bias_stride;
  Span rows, columns;
  int batch, channels, lanes, channel_blocks, strips, segment_rows, segments;
  bool flipped;
  float least;  ///< 0 for a ReLU
  Activation activation;
  bool costly;  ///< the epilogue has another activation or a residual
};

template <class T, int kTaps>
__device__ void load_filter(const Filtering& f, int first_channel, float (&filter)[kTaps][kTaps]) {
  // Filters are stored channel after channel, so the block reads them together.
  constexpr int kSize = kTaps * kTaps;
  __shared__ float staged[kMaxLanes][kSize | 1];
  const int count = min(f.lanes, f.channels - first_channel) * kSize;
  const T* first = static_cast<const T*>(f.filter) + int64_t{first_channel} * kSize;
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < kMaxLanes * kSize; i += kThreads) {
    const unsigned index = thread + i;
    if (index < count)
      staged[index / kSize][f.flipped ? kSize - 1 - index % kSize : index % kSize] = first[index];
  }
  __syncthreads();
#pragma unroll
  for (int tap = 0; tap < kSize; ++tap)
    filter[tap / kTaps][tap % kTaps] = staged[threadIdx.x & (f.lanes - 1)][tap];
}

/// The epilogue of a row of a strip, after its steps by channel. `pixel` is where the row will be stored.
template <class T, int kWide>
__device__ void finish_row(const Filtering& f, float (&values)[kWide], const T* pixel, uint32_t wanted) {
  Row<T, kWide> residual;
  const T* beside = static_cast<const T*>(f.residual) + (pixel - static_cast<const T*>(f.target));
  if (f.residual) residual.fetch(beside, f.channels, wanted);
  activate_sums<T>(f.activation, values);
  if (!f.residual) return;
  float terms[kWide];
  residual.widen(terms);
#pragma unroll
  for (int j = 0; j < kWide; ++j) values[j] += terms[j];
}

/// Each step reads `kDown` source rows and completes `kUp` target rows. Slot `a` of `acc` holds the
/// segment's row `kUp * step - a`, so each step's first FMA into a slot also moves the rows along.
template <class T, int kTaps, int kDown, int kUp, bool kFuses = false>
__global__ void __launch_bounds__(kThreads, blocks_for(kTaps* kTaps + slots_of(kTaps, kDown) * strip_of(kUp) +
                                                       2 * kDown * read_of(kTaps, kDown, kUp) + 4 * kFuses))
    depthwise_filter(const Filtering f) {
  constexpr int kWide = strip_of(kUp);
  constexpr int kRead = read_of(kTaps, kDown, kUp);
  constexpr int kSlots = slots_of(kTaps, kDown);

  const int first_channel = blockIdx.x % f.channel_blocks * f.lanes;
  const int segment = blockIdx.x / f.channel_blocks % f.segments;
  const int strip = blockIdx.x / f.channel_blocks / f.segments * (kThreads / f.lanes) + threadIdx.x / f.lanes;
  const int channel = first_channel + (threadIdx.x & (f.lanes - 1));
  const int64_t image = strip / f.strips;
  float filter[kTaps][kTaps];
  device::pdl_wait();
  load_filter<T>(f, first_channel, filter);
  if (channel >= f.channels || image >= f.batch) return;

  const int top = f.rows.origin + segment * f.segment_rows;
  const int left = f.columns.origin + strip % f.strips * kWide;
  const int bottom = min(top + f.segment_rows, f.rows.target);
  const int source_left = (kDown * left - f.columns.padding) / kUp;
  const int source_bottom = min(f.rows.source, (kDown * (bottom - 1) + kTaps - 1 - f.rows.padding) / kUp + 1);
  const int source_pitch = f.columns.source * f.channels;
  const int target_pitch = f.columns.target * f.channels;
  const T* source = static_cast<const T*>(f.source) +
                    (image * f.rows.source * f.columns.source + source_left) * f.channels + channel;
  T* target =
      static_cast<T*>(f.target) + (image * f.rows.target * f.columns.target + left) * f.channels + channel;
  const auto affine =
      kFuses && f.affine ? Affine<float>::load(f.affine, f.channels, channel) : Affine<float>{0, 1, -0.0F};
  const float bias =
      f.bias ? static_cast<float>(static_cast<const T*>(f.bias)[channel * f.bias_stride]) : affine.bias;

  const uint32_t readable = inside<kRead>(source_left, f.columns.source);
  const uint32_t writable = inside<kWide>(left, f.columns.target);

  // Steps that would read only padding and complete no row are skipped.
  const int first_source_row = (kDown * top - f.rows.padding) / kUp;
  const int skipped = min(max(-first_source_row, 0) / kDown, (kSlots - 1) / kUp);
  int source_row = first_source_row + skipped * kDown;
  int oldest = top + skipped * kUp - (kSlots - 1);
  source += int64_t{source_pitch} * source_row;
  target += int64_t{target_pitch} * oldest;

  Row<T, kRead> rows[kDown];
  const auto fetch = [&](int row) {
#pragma unroll
    for (int phase = 0; phase < kDown; ++phase)
      rows[phase].fetch(advance(source, source_pitch), f.channels,
                        row + phase >= 0 && row + phase < source_bottom ? readable : 0);
  };
  float acc[kSlots][kWide];
#pragma unroll
  for (int i = 0; i < kSlots * kWide; ++i) acc[i / kWide][i % kWide] = bias;
  const auto move_into = [&](int slot) {
#pragma unroll
    for (int j = 0; j < kWide; ++j) acc[slot][j] = slot >= kUp ? acc[slot - kUp][j] : bias;
  };
  const auto store_oldest = [&] {
#pragma unroll
    for (int slot = kSlots - 1; slot >= kSlots - kUp; --slot, ++oldest) {
      T* pixel = advance(target, target_pitch);
      const uint32_t wanted = oldest >= max(top, 0) && oldest < bottom ? writable : 0;
      float values[kWide];
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const float value = kFuses ? fmaf(acc[slot][j], affine.scale, affine.shift) : acc[slot][j];
        values[j] = kUp == 1 ? at_least(value, f.least) : value;
      }
      if (kFuses && f.costly) finish_row(f, values, pixel, wanted);
#pragma unroll
      for (int j = 0; j < kWide; ++j) store_if(wanted & 1U << j, advance(pixel, f.channels), values[j]);
    }
  };

  fetch(source_row);
#pragma unroll 1
  while (source_row < source_bottom && oldest < bottom) {
    float values[kDown][kRead];
#pragma unroll
    for (int phase = 0; phase < kDown; ++phase) rows[phase].widen(values[phase]);
    fetch(source_row += kDown);
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      move_into(slot);
#pragma unroll
      for (int tap = 0; tap < kDown * kTaps; ++tap) {
        const int phase = tap / kTaps;
        const int r = kDown * slot + phase;
        const int s = tap % kTaps;
#pragma unroll
        for (int j = 0; j < kWide; ++j) {
          if (r < kTaps && (kDown * j + s) % kUp == 0)
            acc[slot][j] = fmaf(filter[r][s], values[phase][(kDown * j + s) / kUp], acc[slot][j]);
        }
      }
    }
    store_oldest();
  }
#pragma unroll 1
  while (oldest < bottom) {  // NOLINT(bugprone-infinite-loop): store_oldest moves on
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) move_into(slot);
    store_oldest();
  }
}

int up_of(const Convolution& conv) { return conv.direction == Direction::forward ? 1 : conv.width.stride; }

Span span_of(const Convolution& conv, const Axis& axis) {
  if (conv.direction == Direction::forward)
    return {static_cast<int>(axis.in), static_cast<int>(axis.out), static_cast<int>(axis.padding), 0};
  const int padding = axis.taps - 1 - axis.padding;
  return {static_cast<int>(axis.out), static_cast<int>(axis.in), padding,
          padding % up_of(conv) != 0 ? -1 : 0};
}

int64_t rows_of(const Convolution& conv) {
  const Span rows = span_of(conv, conv.height);
  return int64_t{rows.target} - rows.origin;
}

int64_t strips_of(const Convolution& conv) {
  const Span columns = span_of(conv, conv.width);
  return ceil_div(int64_t{columns.target} - columns.origin, strip_of(up_of(conv)));
}

class DepthwiseFilter : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_depthwise(conv);
    const int64_t halo =
        (conv.height.taps - 1) / (conv.direction == Direction::forward ? conv.height.stride : 1);
    offer_segments(problem, offers, rows_of(conv), strips_of(conv), halo);
  }

  DepthwiseFilter(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, kNeeds),
        tiling_(conv(), planner.config(), rows_of(conv()), strips_of(conv())) {}

 private:
  void launch(const Context& context, const Addresses& at) const override {
    const Convolution& c = conv();
    const bool forward = c.direction == Direction::forward;

    const Filtering filtering{.source = forward ? at.x : at.y,
                              .filter = at.weight,
                              .bias = at.bias,
                              .affine = at.affine,
                              .residual = at.residual,
                              .target = forward ? at.y : at.x,
                              .bias_stride = c.bias ? c.bias.strides[1] : 0,
                              .rows = span_of(c, c.height),
                              .columns = span_of(c, c.width),
                              .batch = static_cast<int>(c.batch),
                              .channels = static_cast<int>(c.groups),
                              .lanes = tiling_.lanes,
                              .channel_blocks = tiling_.channel_blocks,
                              .strips = static_cast<int>(strips_of(c)),
                              .segment_rows = tiling_.segment_rows,
                              .segments = tiling_.segments,
                              .flipped = !forward,
                              .least = c.activation == Activation::relu ? 0 : -INFINITY,
                              .activation = c.activation,
                              .costly = c.has_costly_epilogue()};
    visit_variant(c, [&]<class T, int kTaps, int kStride>() {
      const auto kernel = c.affine || filtering.costly ? depthwise_filter<T, kTaps, kStride, 1, true>
                          : forward                    ? depthwise_filter<T, kTaps, kStride, 1>
                                                       : depthwise_filter<T, kTaps, 1, kStride>;
      device::launch(context, {tiling_.channel_blocks * tiling_.strip_blocks * tiling_.segments, kThreads},
                     kernel, filtering);
    });
  }

  Tiling tiling_;
};

const KernelOf<DepthwiseFilter> kernel({.name = "cuda.depthwise",
                                        .operators = "conv _scaled_conv conv_grad_input"});

}  // namespace
}  // namespace opsmith::conv::depthwise
