// A stem's input gradient. A warp makes part of one row of dx in two stages. MMAs sum over the filters and
// over the filter rows that reach it, which leaves a term for each column of dy, filter column and channel.
// Then each pixel gathers its terms through shared memory. A block's warps take neighbouring rows, which
// share dy in the L1 cache.

#include "../stem.h"

namespace opsmith::conv::stem {
namespace {

constexpr int kMinWarps = 4;
constexpr int kSpan = 64;          // columns of dy for each warp
constexpr int kPitch = kSpan + 8;  // which keeps the stores of terms free of bank conflicts
constexpr int kDepth = 32;         // filters for each pair of MMAs: 16 bytes for each lane of a pixel
constexpr int kMaxBlocks = 3;      // of 16 (filter column, channel) terms

/// The most warps that the registers allow.
constexpr int most_warps(int blocks) { return blocks < kMaxBlocks ? 12 : 8; }

/// Shared memory holds the filters as [filter row][chunk of depth][block of terms][MMA][lane], then each
/// warp's terms.
struct SharedLayout {
  SharedLayout(const Stem& stem, int warps)
      : warps(warps),
        terms(stem.columns.taps * stem.channels),
        blocks(ceil_div(terms, 16)),
        chunks((stem.filters + kDepth - 1) / kDepth),
        fragments(stem.rows.taps * chunks * blocks * 64),
        bytes(fragments * sizeof(uint4) + warps * terms * kPitch * sizeof(float)),
        halo((stem.columns.taps - 1) / stem.columns.stride),
        width((kSpan - halo) * stem.columns.stride),
        across((stem.columns.in + stem.columns.padding + width - 1) / width),
        down(ceil_div(stem.rows.in, warps)) {}

  int warps, terms, blocks, chunks, fragments, bytes;
  int halo;   ///< columns of dy that two neighbouring spans both read
  int width;  ///< columns of the padded dx that a span completes
  int across, down;
};

template <int kBlocks>
__device__ void load_filters(const Stem& stem, const SharedLayout& layout, uint4* fragments) {
  const Images& weight = stem.weight;
#pragma unroll 2
  for (int i = threadIdx.x; i < layout.fragments; i += blockDim.x) {
    const int term = i / 64 % kBlocks * 16 + i % 32 / 4;
    const int r = i / (64 * kBlocks) / layout.chunks;
    const int filter = i / (64 * kBlocks) % layout.chunks * kDepth + i % 4 * 8 + i / 32 % 2 * 4;
    const auto four_filters = [&](int of) {
      const int s = of / stem.channels;
      const int offset =
          (of - s * stem.channels) * weight.channel_stride + r * weight.row_stride + s * weight.column_stride;
      return load_pixel(weight.data + filter * weight.outer_stride + offset, weight.outer_stride, kChannels,
                        of < layout.terms && filter < stem.filters);
    };
    const uint2 near = four_filters(term);
    const uint2 far = four_filters(term + 8);
    fragments[i] = {near.x, far.x, near.y, far.y};
  }
}

/// Leaves `terms[filter column * channels + channel][column of dy - first]` for one row of dx.
template <class T, int kBlocks>
__device__ void make_terms(const Stem& stem, const SharedLayout& layout, const uint4* fragments,
                           int64_t image, int row, int first, float* terms) {
  const int lane = threadIdx.x % 32;
  const int padded_row = row + stem.rows.padding;
  float acc[kSpan / 8][kBlocks][4] = {};
  for (int r = padded_row % stem.rows.stride, dy_row = padded_row / stem.rows.stride;
       r < stem.rows.taps && dy_row >= 0; r += stem.rows.stride, --dy_row) {
    if (dy_row >= stem.rows.out) continue;
    const int column = first + lane / 4;
    const uint16_t* dy =
        stem.y + ((image * stem.rows.out + dy_row) * stem.columns.out + column) * stem.filters + lane % 4 * 8;
#pragma unroll 1
    for (int chunk = 0; chunk < layout.chunks; ++chunk) {
      uint4 pixels[kSpan / 8];
      const uint16_t* from = dy + chunk * kDepth;
#pragma unroll
      for (int i = 0; i < kSpan / 8; ++i) {
        const bool inside = static_cast<unsigned>(column + 8 * i) < stem.columns.out &&
                            chunk * kDepth + lane % 4 * 8 < stem.filters;
        const auto* pixel = reinterpret_cast<const uint4*>(advance(from, 8 * stem.filters));
        pixels[i] = inside ? __ldg(pixel) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kBlocks * 2; ++i) {
        const uint4 a = fragments[((r * layout.chunks + chunk) * kBlocks * 2 + i) * 32 + lane];
#pragma unroll
        for (int n = 0; n < kSpan / 8; ++n)
          mma<T>(acc[n][i / 2], a, i % 2 ? uint2{pixels[n].z, pixels[n].w} : uint2{pixels[n].x, pixels[n].y});
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kBlocks * 2; ++i) {
    const int term = i * 8 + lane / 4;
    if (term >= layout.terms) break;
#pragma unroll
    for (int n = 0; n < kSpan / 8; ++n) {
      const float* pair = &acc[n][i / 2][i % 2 * 2];
      *reinterpret_cast<float2*>(terms + term * kPitch + n * 8 + lane % 4 * 2) = {pair[0], pair[1]};
    }
  }
}

template <class T, int kBlocks>
__global__ void __launch_bounds__(32 * most_warps(kBlocks), 1)
    stem_grad_input(const Stem stem, const SharedLayout layout) {
  extern __shared__ uint4 shared[];

  load_filters<kBlocks>(stem, layout, shared);
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const int stride = stem.columns.stride;
  const float per_stride = 1.0F / stride;
  float* const terms = reinterpret_cast<float*>(shared + layout.fragments) + warp * layout.terms * kPitch;
  for (int index = blockIdx.x; index < stem.batch * layout.down * layout.across; index += gridDim.x) {
    const int span = index % layout.across;
    const int row = index / layout.across % layout.down * layout.warps + warp;
    const int64_t image = index / layout.across / layout.down;
    if (row >= stem.rows.in) continue;
    __syncwarp();
    make_terms<T, kBlocks>(stem, layout, shared, image, row, span * (kSpan - layout.halo) - layout.halo,
                           terms);
    __syncwarp();

    T* const dx = reinterpret_cast<T*>(stem.x.data) + image * stem.x.outer_stride + row * stem.x.row_stride;
    for (int at = threadIdx.x % 32; at < layout.width; at += 32) {
      const int column = span * layout.width + at - stem.columns.padding;
      if (column < 0 || column >= stem.columns.in) continue;
      const int nearest = static_cast<int>((at + 0.5F) * per_stride);
      int s = at - nearest * stride;
      const float* term = terms + s * stem.channels * kPitch + nearest + layout.halo;
      float totals[kChannels] = {};
#pragma unroll 1
      for (; s < stem.columns.taps; s += stride, term += stride * stem.channels * kPitch - 1) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) totals[c] += c < stem.channels ? term[c * kPitch] : 0.0F;
      }
      T* out = dx + column * stem.x.column_stride;
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        store_if(c < stem.channels, advance(out, stem.x.channel_stride), totals[c]);
    }
  }
}

class StemGradInput : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_stem(conv);
    const Stem stem(conv, {});
    const SharedLayout layout(stem, kMinWarps);
    require(layout.blocks <= kMaxBlocks, "a filter row of ", stem.columns.taps, " taps of ", stem.channels,
            " channels has more than ", kMaxBlocks * 16, " terms");
    require_shared(problem, layout.bytes);
    // Large blocks share more of dy, but with few terms, small ones let an SM hold more warps.
    const int most = most_warps(layout.blocks);
    const bool few_terms = layout.blocks == 1;
    for (const int warps : {few_terms ? kMinWarps : most, few_terms ? most : kMinWarps}) {
      if (SharedLayout(stem, warps).bytes <= problem.gpu().shared_memory_per_block)
        offers.add({{"warps", warps}}, cost_of(problem));
    }
  }

  StemGradInput(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))),
        layout_(Stem(conv(), {}), planner.config()["warps"]) {
    const Stem stem(conv(), {});
    kernel_ = visit_half(conv().dtype, [&]<class T>(T) {
      if (layout_.blocks == 1) return &stem_grad_input<T, 1>;
      return layout_.blocks == 2 ? &stem_grad_input<T, 2> : &stem_grad_input<T, kMaxBlocks>;
    });
    grid_ = blocks_for(reinterpret_cast<const void*>(kernel_), 32 * layout_.warps, layout_.bytes,
                       planner.context(), stem.batch * layout_.down * layout_.across, 1);
    planner.uses_tensor_cores();
  }

 private:
  void launch(const Context& context, const Addresses& at) const override {
    kernel_<<<grid_, 32 * layout_.warps, layout_.bytes, context.stream>>>(Stem(conv(), at), layout_);
    OPSMITH_CUDA(cudaGetLastError());
  }

  void (*kernel_)(Stem, SharedLayout);
  int grid_;
  SharedLayout layout_;
};

const KernelOf<StemGradInput> kernel({.name = "cuda.stem", .operators = "conv_grad_input"});

}  // namespace
}  // namespace opsmith::conv::stem
