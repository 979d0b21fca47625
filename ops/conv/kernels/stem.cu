// A stem's forward pass, as an implicit GEMM. Each MMA takes 16 filters, 8 pixels of a row, and four taps of
// four channels. Blocks are persistent and keep their filters in shared memory. Several share an SM, which
// hides their loads.
#include "../stem.h"
#include "opsmith/device/vector.h"

namespace opsmith::conv::stem {
namespace {

constexpr int kWarpRows = 4;
constexpr int kThreads = 32 * kTile / kWarpRows;
constexpr int kTapsPerStep = 4;
constexpr int kGroup = 32;  // a block takes one or two groups of this many filters

struct Finish {
  const void* bias;
  int64_t bias_stride;
  const void* affine;
  const void* residual;
  Activation activation;
  float least;  ///< 0 for a ReLU
};

/// Where things lie in shared memory, in bytes.
struct SharedLayout {
  SharedLayout(const Stem& stem, int groups)
      : steps((stem.rows.taps * stem.columns.taps + kTapsPerStep - 1) / kTapsPerStep),
        biases(steps * groups * kGroup * kTapsPerStep * sizeof(uint2)),
        scalings(biases + groups * kGroup * sizeof(float)),
        offsets(scalings + groups * kGroup * sizeof(float2)),
        zeros(offsets + steps * kTapsPerStep * sizeof(int)),
        pixels(zeros + sizeof(uint2)),
        bytes(pixels + stem.rows.reach() * stem.columns.reach() * sizeof(uint2)) {}

  int steps, biases, scalings, offsets, zeros, pixels, bytes;
};

/// Lays the filters out as [step][MMA][lane]. Rows `g` and `g + 8` of MMA `m` are filters `4 * kGroups * g +
/// 2m` and the next, so that each lane ends with consecutive ones.
template <int kGroups>
__device__ void load_filters(const Stem& stem, int steps, int first_filter, uint4* fragments) {
  const Images& weight = stem.weight;
  const int lane = threadIdx.x % 32;
#pragma unroll 4
  for (int i = threadIdx.x / 32; i < steps * kGroups * 2; i += kThreads / 32) {
    const int tap = i / (kGroups * 2) * kTapsPerStep + lane % 4;
    const int r = tap / stem.columns.taps;
    const int filter = first_filter + lane / 4 * 4 * kGroups + i % (kGroups * 2) * 2;
    const bool inside = filter < stem.filters && r < stem.rows.taps;
    const uint16_t* first = weight.data + filter * weight.outer_stride +
                            (r * weight.row_stride + (tap - r * stem.columns.taps) * weight.column_stride);
    const uint2 near = load_pixel(first, weight.channel_stride, stem.channels, inside);
    const uint2 far = load_pixel(first + weight.outer_stride, weight.channel_stride, stem.channels, inside);
    fragments[i * 32 + lane] = {near.x, far.x, near.y, far.y};
  }
}

/// Each of `scalings` is the scale and the shift of one of the lane's filters.
template <int kProducts>
__device__ void scale_accumulators(const float2* scalings, float (&acc)[kWarpRows * 2][kProducts][4]) {
#pragma unroll
  for (int filter = 0; filter < 2 * kProducts; ++filter) {
    const auto [scale, shift] = scalings[filter];
#pragma unroll
    for (int i = 0; i < kWarpRows * 4; ++i) {
      float& sum = acc[i / 2][filter / 2][filter % 2 * 2 + i % 2];
      sum = fmaf(sum, scale, shift);
    }
  }
}

template <class T, bool kCostly, int kProducts>
__device__ void store_accumulators(const Stem& stem, Tile tile, int first_row, int filter,
                                   const Finish& finish, const float (&acc)[kWarpRows * 2][kProducts][4]) {
  struct alignas(4 * kProducts) Filters {
    uint32_t pairs[kProducts];
  };
  const int top = tile.top + first_row;
  const int left = tile.left + threadIdx.x % 4 * 2;
  if (filter >= stem.filters) return;
  uint16_t* const out =
      stem.y + ((tile.image * stem.rows.out + top) * stem.columns.out + left) * stem.filters + filter;
#pragma unroll
  for (int i = 0; i < kWarpRows * 4; ++i) {
    const int row = i / 4;
    const int column = i / 2 % 2 * 8 + i % 2;
    const bool inside = top + row < stem.rows.out && left + column < stem.columns.out;
    uint16_t* const place = out + (row * stem.columns.out + column) * stem.filters;
    float values[2 * kProducts];
#pragma unroll
    for (int f = 0; f < 2 * kProducts; ++f)
      values[f] = at_least(acc[i / 2][f / 2][f % 2 * 2 + i % 2], finish.least);
    if (kCostly) activate_sums<T>(finish.activation, values);
    if (kCostly && finish.residual && inside) {
      using Terms = device::Vector<T, 2 * kProducts>;
      const Terms terms =
          *reinterpret_cast<const Terms*>(static_cast<const T*>(finish.residual) + (place - stem.y));
#pragma unroll
      for (int f = 0; f < 2 * kProducts; ++f) values[f] += static_cast<float>(terms.values[f]);
    }
    Filters packed;
#pragma unroll
    for (int m = 0; m < kProducts; ++m) packed.pairs[m] = pack<T>(values[2 * m], values[2 * m + 1]);
    if (inside) *reinterpret_cast<Filters*>(place) = packed;
  }
}

template <class T, int kGroups, bool kCostly>
__global__ void __launch_bounds__(kThreads, kGroups == 2 ? 3 - kCostly : 4)
    stem_forward(const Stem stem, const SharedLayout layout, const Finish finish) {
  extern __shared__ uint4 shared[];

  char* const bytes = reinterpret_cast<char*>(shared);
  auto* const biases = reinterpret_cast<float*>(bytes + layout.biases);
  auto* const scalings = reinterpret_cast<float2*>(bytes + layout.scalings);
  auto* const offsets = reinterpret_cast<int*>(bytes + layout.offsets);
  auto* const pixels = reinterpret_cast<uint2*>(bytes + layout.pixels);
  const int pitch = stem.columns.reach();
  const int first_filter = blockIdx.y * kGroups * kGroup;

  load_filters<kGroups>(stem, layout.steps, first_filter, shared);
  if (const int filter = first_filter + threadIdx.x; threadIdx.x < kGroups * kGroup) {
    const bool present = finish.bias && filter < stem.filters;
    biases[threadIdx.x] =
        present ? static_cast<float>(static_cast<const T*>(finish.bias)[filter * finish.bias_stride]) : 0.0F;
    if (finish.affine && filter < stem.filters) {
      const auto affine = Affine<float>::load(finish.affine, stem.filters, filter);
      biases[threadIdx.x] = affine.bias;
      scalings[threadIdx.x] = {affine.scale, affine.shift};
    }
  }
  for (int tap = threadIdx.x; tap < layout.steps * kTapsPerStep; tap += kThreads) {
    const int r = tap / stem.columns.taps;
    offsets[tap] = r < stem.rows.taps ? r * pitch + tap % stem.columns.taps : -1;
  }

  if (threadIdx.x == 0) pixels[-1] = {};

  const int lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 * kWarpRows;
  const int row_step = stem.rows.stride * pitch;
  const int corner = first_row * row_step + lane / 4 * stem.columns.stride;
  for (int index = blockIdx.x; index < stem.tiles(); index += gridDim.x) {
    const Tile tile(stem, index);
    __syncthreads();
    load_input<kThreads, 11>(stem, tile, pitch, [&](int at, uint2 pixel) { pixels[at] = pixel; });
    __syncthreads();

    constexpr int kProducts = kGroups * 2;
    const int lane_filter = lane / 4 * 2 * kProducts;
    float acc[kWarpRows * 2][kProducts][4];  // for each half of a row
#pragma unroll
    for (int m = 0; m < kProducts; ++m) {
      const float2 pair = *reinterpret_cast<const float2*>(biases + lane_filter + 2 * m);
#pragma unroll
      for (int i = 0; i < kWarpRows * 8; ++i) acc[i / 4][m][i % 4] = i % 4 < 2 ? pair.x : pair.y;
    }
    int next = offsets[lane % 4];
#pragma unroll 1
    for (int i = 0; i < layout.steps; ++i) {
      // Past the last tap the pixels are 0 as well as the filters, since 0 times an infinite pixel is NaN.
      const uint2* const first = pixels + (next >= 0 ? corner + next : -1);
      const int down = next >= 0 ? row_step : 0;
      const int across = next >= 0 ? 8 * stem.columns.stride : 0;
      next = offsets[min(i + 1, layout.steps - 1) * kTapsPerStep + lane % 4];
      uint4 a[kProducts];
#pragma unroll
      for (int m = 0; m < kProducts; ++m) a[m] = shared[(i * kProducts + m) * 32 + lane];
#pragma unroll
      for (int n = 0; n < kWarpRows * 2; ++n) {
        const uint2 b = first[n / 2 * down + n % 2 * across];
#pragma unroll
        for (int m = 0; m < kProducts; ++m) mma<T>(acc[n][m], a[m], b);
      }
    }
    if (finish.affine) scale_accumulators(scalings + lane_filter, acc);
    store_accumulators<T, kCostly>(stem, tile, first_row, first_filter + lane_filter, finish, acc);
  }
}

int groups_of(const Config& config) { return config["filters"] == kFilters ? 2 : 1; }

class StemForward : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_stem(conv);
    const Stem stem(conv, {});
    require_shared(problem, SharedLayout(stem, 1).bytes);
    // Wide blocks load the input less often, unless half of one would be idle or few would fit.
    const bool wide_is_better = ceil_div(stem.filters, kGroup) % 2 == 0 &&
                                2 * SharedLayout(stem, 2).bytes <= problem.gpu().shared_memory_per_block;
    if (wide_is_better) offers.add({{"filters", kFilters}}, cost_of(problem));
    offers.add({{"filters", kGroup}}, cost_of(problem));
  }

  StemForward(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))),
        layout_(Stem(conv(), {}), groups_of(planner.config())) {
    const Stem stem(conv(), {});
    const int groups = groups_of(planner.config());
    kernel_ = visit_half(conv().dtype, [&]<class T>(T) {
      if (conv().has_costly_epilogue())
        return groups == 2 ? stem_forward<T, 2, true> : stem_forward<T, 1, true>;
      return groups == 2 ? stem_forward<T, 2, false> : stem_forward<T, 1, false>;
    });
    grid_.y = ceil_div(stem.filters, groups * kGroup);
    grid_.x = blocks_for(reinterpret_cast<const void*>(kernel_), kThreads, layout_.bytes, planner.context(),
                         stem.tiles(), grid_.y);
    planner.uses_tensor_cores();
  }

 private:
  void launch(const Context& context, const Addresses& at) const override {
    const Finish finish{at.bias,           conv().bias ? conv().bias.strides[1] : 0,
                        at.affine,         at.residual,
                        conv().activation, conv().activation == Activation::relu ? 0 : -INFINITY};
    kernel_<<<grid_, kThreads, layout_.bytes, context.stream>>>(Stem(conv(), at), layout_, finish);
    OPSMITH_CUDA(cudaGetLastError());
  }

  void (*kernel_)(Stem, SharedLayout, Finish);
  dim3 grid_;
  SharedLayout layout_;
};

const KernelOf<StemForward> kernel({.name = "cuda.stem", .operators = "conv _scaled_conv"});

}  // namespace
}  // namespace opsmith::conv::stem
