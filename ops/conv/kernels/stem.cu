// A stem's forward pass. Each MMA takes 16 pixels of a row, 8 filters, and a depth of four taps of four
// channels. Blocks are persistent and keep their filters in shared memory; several on an SM overlap each
// other's loads.
#include "../stem.h"

#include "../device.h"

namespace opsmith::conv::stem {
namespace {

constexpr int kWarpRows = 4;
constexpr int kThreads = 32 * kTile / kWarpRows;
constexpr int kTapsPerStep = 4;
constexpr int kGroup = 32;  // filters that the four lanes of a pixel store together, 8 each

struct Bias {
  const void* data;
  int64_t stride;
  float least;  ///< 0 for a ReLU
};

/// Where things lie in shared memory, in bytes.
struct Arrangement {
  OPSMITH_HOST_DEVICE Arrangement(const Stem& stem, int groups)
      : steps((stem.rows.taps * stem.columns.taps + kTapsPerStep - 1) / kTapsPerStep),
        biases(steps * groups * kGroup * kTapsPerStep * sizeof(uint2)),
        offsets(biases + groups * kGroup * sizeof(float)),
        pixels(offsets + steps * kTapsPerStep * sizeof(int)),
        bytes(pixels + stem.rows.reach() * stem.columns.reach() * sizeof(uint2)) {}

  int steps, biases, offsets, pixels, bytes;
};

/// Lays the filters out as [step][pair of MMAs][lane][MMA]. Column `2t + e` of a group's MMA `i` is its
/// filter `8t + 2i + e`, so that each lane ends with 8 consecutive ones.
template <int kGroups>
__device__ void load_filters(const Stem& stem, int steps, int first_filter, uint2* fragments) {
  const Images& weight = stem.weight;
  const int lane = threadIdx.x / 2 % 32;
  const int column = lane / 4;
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const int tap = step * kTapsPerStep + lane % 4;
    const int r = tap / stem.columns.taps;
    const int offset = r * weight.row_stride + (tap - r * stem.columns.taps) * weight.column_stride;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int product = threadIdx.x / 64 * 2 + threadIdx.x % 2;
      const int filter = first_filter + group * kGroup + column / 2 * 8 + product * 2 + column % 2;
      fragments[(step * kGroups + group) * kThreads + threadIdx.x] =
          load_pixel(weight.data + filter * weight.outer_stride + offset, weight.channel_stride,
                     stem.channels, filter < stem.filters && r < stem.rows.taps);
    }
  }
}

template <class T, int kGroups>
__global__ void __launch_bounds__(kThreads, kGroups == 2 ? 3 : 4)
    stem_forward(const Stem stem, const Bias bias) {
  extern __shared__ uint4 shared[];
  const Arrangement places(stem, kGroups);
  char* const bytes = reinterpret_cast<char*>(shared);
  auto* const biases = reinterpret_cast<float*>(bytes + places.biases);
  auto* const offsets = reinterpret_cast<int*>(bytes + places.offsets);
  auto* const pixels = reinterpret_cast<uint2*>(bytes + places.pixels);
  const int pitch = stem.columns.reach();
  const int first_filter = blockIdx.y * kGroups * kGroup;

  load_filters<kGroups>(stem, places.steps, first_filter, reinterpret_cast<uint2*>(shared));
  if (const int filter = first_filter + threadIdx.x; threadIdx.x < kGroups * kGroup) {
    const bool present = bias.data && filter < stem.filters;
    biases[threadIdx.x] =
        present ? static_cast<float>(static_cast<const T*>(bias.data)[filter * bias.stride]) : 0.0F;
  }
  for (int tap = threadIdx.x; tap < places.steps * kTapsPerStep; tap += kThreads) {
    const int r = tap / stem.columns.taps;
    offsets[tap] = r < stem.rows.taps ? r * pitch + tap % stem.columns.taps : -1;
  }

  const int lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 * kWarpRows;
  const int row_step = stem.rows.stride * pitch;
  const uint2* const corner = pixels + first_row * row_step + lane / 4 * stem.columns.stride;
  for (int index = blockIdx.x; index < stem.tiles(); index += gridDim.x) {
    const Tile tile(stem, index);
    __syncthreads();
    load_input<kThreads, 11>(stem, tile, pitch, [&](int at, uint2 pixel) { pixels[at] = pixel; });
    __syncthreads();

    float sums[kWarpRows][kGroups * 4][4];
#pragma unroll
    for (int n = 0; n < kGroups * 4; ++n) {
      const float2 pair =
          *reinterpret_cast<const float2*>(biases + n / 4 * kGroup + lane % 4 * 8 + n % 4 * 2);
#pragma unroll
      for (int i = 0; i < kWarpRows * 4; ++i) sums[i / 4][n][i % 4] = i % 2 ? pair.y : pair.x;
    }
#pragma unroll 1
    for (int step = 0; step < places.steps; ++step) {
      // Past the last tap the pixels are 0 as well as the filters, since 0 times an infinite pixel is NaN.
      const int offset = offsets[step * kTapsPerStep + lane % 4];
      uint4 a[kWarpRows];
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        const uint2* pixel = corner + offset + row * row_step;
        const uint2 near = offset >= 0 ? pixel[0] : uint2{};
        const uint2 far = offset >= 0 ? pixel[8 * stem.columns.stride] : uint2{};
        a[row] = {near.x, far.x, near.y, far.y};
      }
#pragma unroll
      for (int pair = 0; pair < kGroups * 2; ++pair) {
        const uint4 b = shared[(step * kGroups * 2 + pair) * 32 + lane];
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) {
          mma<T>(sums[row][2 * pair], a[row], {b.x, b.y});
          mma<T>(sums[row][2 * pair + 1], a[row], {b.z, b.w});
        }
      }
    }

    const int top = tile.top + first_row;
    const int left = tile.left + lane / 4;
    const int filter = first_filter + lane % 4 * 8;
    uint16_t* const out =
        stem.y + ((tile.image * stem.rows.out + top) * stem.columns.out + left) * stem.filters + filter;
#pragma unroll
    for (int i = 0; i < kWarpRows * 2 * kGroups; ++i) {
      const int row = i / (2 * kGroups);
      const int half = i / kGroups % 2;
      const int group = i % kGroups;
      const auto pair = [&](int n) {
        const float (&four)[4] = sums[row][group * 4 + n];
        return pack<T>(at_least(four[2 * half], bias.least), at_least(four[2 * half + 1], bias.least));
      };
      if (top + row < stem.rows.out && left + 8 * half < stem.columns.out &&
          filter + group * kGroup < stem.filters)
        *reinterpret_cast<uint4*>(out + (row * stem.columns.out + 8 * half) * stem.filters +
                                  group * kGroup) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

class StemForward : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    require_stem(conv);
    const Stem stem(conv, {});
    require_shared(problem, Arrangement(stem, 1).bytes);
    // Wide blocks load the input less often, unless half of one would be idle or few would fit.
    const bool wide_is_better = ceil_div(stem.filters, kGroup) % 2 == 0 &&
                                2 * Arrangement(stem, 2).bytes <= problem.gpu().shared_memory_per_block;
    if (wide_is_better) offers.add({{"filters", kFilters}}, estimate_seconds(problem));
    offers.add({{"filters", kGroup}}, estimate_seconds(problem));
  }

  StemForward(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))) {
    const Stem stem(conv(), {});
    const int groups = planner.config()["filters"] == kFilters ? 2 : 1;
    if (conv().dtype == DType::float16) {
      kernel_ = groups == 2 ? stem_forward<__half, 2> : stem_forward<__half, 1>;
    } else {
      kernel_ = groups == 2 ? stem_forward<__nv_bfloat16, 2> : stem_forward<__nv_bfloat16, 1>;
    }
    shared_bytes_ = Arrangement(stem, groups).bytes;
    grid_.y = ceil_div(stem.filters, groups * kGroup);
    grid_.x = blocks_for(reinterpret_cast<const void*>(kernel_), kThreads, shared_bytes_, problem.gpu(),
                         stem.tiles(), grid_.y);
    planner.uses_tensor_cores();
  }

 private:
  void launch(const Context& context, const Addresses& at) const override {
    const Bias bias{at.bias, conv().bias ? conv().bias.strides[1] : 0,
                    conv().activation == Activation::relu ? 0 : -INFINITY};
    kernel_<<<grid_, kThreads, shared_bytes_, context.stream>>>(Stem(conv(), at), bias);
    OPSMITH_CUDA(cudaGetLastError());
  }

  void (*kernel_)(Stem, Bias);
  dim3 grid_;
  int shared_bytes_;
};

const KernelOf<StemForward> kernel({.name = "cuda.stem", .operators = "conv"});

}  // namespace
}  // namespace opsmith::conv::stem
