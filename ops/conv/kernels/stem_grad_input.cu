// A stem's input gradient. A warp makes part of one row of dx in two stages. MMAs sum over the filters and
// over the filter rows that reach it, which leaves a term for each column of dy, filter column and channel.
// Then each pixel gathers its terms through shared memory. A block's warps take neighbouring rows, which
// share dy in the L1 cache.
#include "../device.h"
#include "../stem.h"

namespace opsmith::conv::stem {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kSpan = 64;          // columns of dy for each warp
constexpr int kPitch = kSpan + 4;  // which keeps the stores of terms free of bank conflicts
constexpr int kDepth = 32;         // filters for each pair of MMAs: 16 bytes for each lane of a pixel
constexpr int kMostBlocks = 5;     // of 8 (filter column, channel) terms

/// Shared memory holds the filters as [filter row][chunk of depth][block of terms][lane], then each warp's
/// terms.
struct Arrangement {
  OPSMITH_HOST_DEVICE Arrangement(const Stem& stem, int blocks)
      : chunks((stem.filters + kDepth - 1) / kDepth),
        fragments(stem.rows.taps * chunks * blocks * 32),
        bytes(fragments * sizeof(uint4) + kWarps * blocks * 8 * kPitch * sizeof(float)),
        halo((stem.columns.taps - 1) / stem.columns.stride),
        width((kSpan - halo) * stem.columns.stride),
        across((stem.columns.in + stem.columns.padding + width - 1) / width),
        down((stem.rows.in + kWarps - 1) / kWarps) {}

  int chunks, fragments, bytes;
  int halo;   ///< columns of dy that two neighbouring spans both read
  int width;  ///< columns of the padded dx that a span completes
  int across, down;
};

template <int kBlocks>
__device__ void load_filters(const Stem& stem, const Arrangement& places, uint4* fragments) {
  const Images& weight = stem.weight;
#pragma unroll 2
  for (int i = threadIdx.x; i < places.fragments; i += kThreads) {
    const int term = i / 32 % kBlocks * 8 + i % 32 / 4;
    const int s = term / stem.channels;
    const int r = i / (32 * kBlocks) / places.chunks;
    const int filter = i / (32 * kBlocks) % places.chunks * kDepth + i % 4 * 8;
    const bool inside = s < stem.columns.taps && filter < stem.filters;
    const uint16_t* first = weight.data + filter * weight.outer_stride +
                            term % stem.channels * weight.channel_stride + r * weight.row_stride +
                            s * weight.column_stride;
    const uint2 low = load_pixel(first, weight.outer_stride, kChannels, inside);
    const uint2 high = load_pixel(first + 4 * weight.outer_stride, weight.outer_stride, kChannels, inside);
    fragments[i] = {low.x, low.y, high.x, high.y};
  }
}

/// Leaves `terms[filter column * channels + channel][column of dy - first]` for one row of dx.
template <class T, int kBlocks>
__device__ void make_terms(const Stem& stem, const Arrangement& places, const uint4* fragments, int64_t image,
                           int row, int first, float* terms) {
  const int lane = threadIdx.x % 32;
  const int padded_row = row + stem.rows.padding;
  float sums[kSpan / 16][kBlocks][4] = {};
  for (int r = padded_row % stem.rows.stride, dy_row = padded_row / stem.rows.stride;
       r < stem.rows.taps && dy_row >= 0; r += stem.rows.stride, --dy_row) {
    if (dy_row >= stem.rows.out) continue;
    const int column = first + lane / 4;
    const uint16_t* dy =
        stem.y + ((image * stem.rows.out + dy_row) * stem.columns.out + column) * stem.filters + lane % 4 * 8;
#pragma unroll 1
    for (int chunk = 0; chunk < places.chunks; ++chunk) {
      uint4 pixels[kSpan / 8];
#pragma unroll
      for (int i = 0; i < kSpan / 8; ++i) {
        const bool inside = static_cast<unsigned>(column + 8 * i) < stem.columns.out &&
                            chunk * kDepth + lane % 4 * 8 < stem.filters;
        pixels[i] = inside ? __ldg(reinterpret_cast<const uint4*>(dy + chunk * kDepth + 8 * i * stem.filters))
                           : uint4{};
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint4 b = fragments[((r * places.chunks + chunk) * kBlocks + block) * 32 + lane];
#pragma unroll
        for (int m = 0; m < kSpan / 16; ++m) {
          const uint4 near = pixels[2 * m];
          const uint4 far = pixels[2 * m + 1];
          mma<T>(sums[m][block], {near.x, far.x, near.y, far.y}, {b.x, b.y});
          mma<T>(sums[m][block], {near.z, far.z, near.w, far.w}, {b.z, b.w});
        }
      }
    }
  }
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < kSpan / 4; ++i)
      terms[(block * 8 + lane % 4 * 2 + i % 2) * kPitch + i / 2 * 8 + lane / 4] = sums[i / 4][block][i % 4];
  }
}

template <class T, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks <= 3 ? 2 : 1) stem_grad_input(const Stem stem) {
  extern __shared__ uint4 shared[];
  const Arrangement places(stem, kBlocks);
  load_filters<kBlocks>(stem, places, shared);
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const int stride = stem.columns.stride;
  const float per_stride = 1.0F / stride;
  float* const terms = reinterpret_cast<float*>(shared + places.fragments) + warp * kBlocks * 8 * kPitch;
  for (int index = blockIdx.x; index < stem.batch * places.down * places.across; index += gridDim.x) {
    const int span = index % places.across;
    const int row = index / places.across % places.down * kWarps + warp;
    const int64_t image = index / places.across / places.down;
    if (row >= stem.rows.in) continue;
    __syncwarp();
    make_terms<T, kBlocks>(stem, places, shared, image, row, span * (kSpan - places.halo) - places.halo,
                           terms);
    __syncwarp();

    T* const dx = reinterpret_cast<T*>(stem.x.data) + image * stem.x.outer_stride + row * stem.x.row_stride;
    for (int at = threadIdx.x % 32; at < places.width; at += 32) {
      const int column = span * places.width + at - stem.columns.padding;
      if (column < 0 || column >= stem.columns.in) continue;
      const int nearest = static_cast<int>((at + 0.5F) * per_stride);
      int s = at - nearest * stride;
      const float* term = terms + s * stem.channels * kPitch + nearest + places.halo;
      float totals[kChannels] = {};
#pragma unroll 1
      for (; s < stem.columns.taps; s += stride, term += stride * stem.channels * kPitch - 1) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) totals[c] += c < stem.channels ? term[c * kPitch] : 0.0F;
      }
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (c < stem.channels)
          dx[column * stem.x.column_stride + c * stem.x.channel_stride] = static_cast<T>(totals[c]);
      }
    }
  }
}

/// How many blocks of terms the instance for a problem has.
int blocks_of(const Stem& stem) {
  const int needed = ceil_div(stem.columns.taps * stem.channels, 8);
  require(needed <= kMostBlocks, "a filter row of ", stem.columns.taps, " taps of ", stem.channels,
          " channels has more than ", kMostBlocks * 8, " terms");
  return needed <= 3 ? max(needed, 2) : kMostBlocks;
}

template <class T>
auto instance_of(int blocks) {
  return blocks == 2   ? stem_grad_input<T, 2>
         : blocks == 3 ? stem_grad_input<T, 3>
                       : stem_grad_input<T, kMostBlocks>;
}

class StemGradInput : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_stem(conv);
    const Stem stem(conv, {});
    require_shared(problem, Arrangement(stem, blocks_of(stem)).bytes);
    offers.add({}, estimate_seconds(problem));
  }

  StemGradInput(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))) {
    const Stem stem(conv(), {});
    const int blocks = blocks_of(stem);
    const Arrangement places(stem, blocks);
    kernel_ =
        conv().dtype == DType::float16 ? instance_of<__half>(blocks) : instance_of<__nv_bfloat16>(blocks);
    shared_bytes_ = places.bytes;
    grid_ = blocks_for(reinterpret_cast<const void*>(kernel_), kThreads, shared_bytes_, problem.gpu(),
                       stem.batch * places.down * places.across, 1);
    planner.uses_tensor_cores();
  }

 private:
  void launch(const Context& context, const Addresses& at) const override {
    kernel_<<<grid_, kThreads, shared_bytes_, context.stream>>>(Stem(conv(), at));
    OPSMITH_CUDA(cudaGetLastError());
  }

  void (*kernel_)(Stem);
  int grid_;
  int shared_bytes_;
};

const KernelOf<StemGradInput> kernel({.name = "cuda.stem", .operators = "conv_grad_input"});

}  // namespace
}  // namespace opsmith::conv::stem
