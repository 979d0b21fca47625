#include "stem.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "opsmith/cuda/launch.h"

namespace opsmith::conv::stem {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kMaxFilters = 4096;

Side side_of(const Axis& axis) {
  return {static_cast<int>(axis.in), static_cast<int>(axis.out), static_cast<int>(axis.taps),
          static_cast<int>(axis.stride), static_cast<int>(axis.padding)};
}

Images images_of(const Operand& tensor, void* data) {
  const Dims& strides = tensor.strides;
  return {static_cast<uint16_t*>(data), strides[0], static_cast<int>(strides[1]),
          static_cast<int>(strides[3]), static_cast<int>(strides[4])};
}

Format packed_format(const Operand& tensor) {
  return tensor.format() == Format::either ? Format::channels_first : tensor.format();
}

}  // namespace

Stem::Stem(const Convolution& conv, const Addresses& at)
    : x(images_of(conv.x, at.x)),
      weight(images_of(conv.weight, at.weight)),
      y(static_cast<uint16_t*>(at.y)),
      rows(side_of(conv.height)),
      columns(side_of(conv.width)),
      batch(static_cast<int>(conv.batch)),
      channels(static_cast<int>(conv.in_channels)),
      filters(static_cast<int>(conv.out_channels)) {}

Needs needs_of(const Convolution& conv) {
  return {packed_format(conv.x), packed_format(conv.weight), Format::channels_last, kMaxAlignment,
          Needs::Fuses::with_packed_residual};
}

void require_stem(const Convolution& conv) {
  require(is_half(conv.dtype), "dtype is ", conv.dtype, ", not float16 or bfloat16");
  conv.require_plain_images();
  require(conv.groups == 1, "groups is ", conv.groups, ", not 1");
  require(conv.in_channels <= kChannels, "it takes up to ", kChannels, " input channels, not ",
          conv.in_channels);
  require(conv.out_channels % 8 == 0 && conv.out_channels <= kMaxFilters, conv.out_channels,
          " output channels aren't a multiple of 8 up to ", kMaxFilters);
  require(std::max(conv.height.taps, conv.width.taps) <= kMaxTaps, "the filter is ", conv.height.taps, "×",
          conv.width.taps, ", and a side may be at most ", kMaxTaps);
  const int64_t pixels =
      conv.batch * std::max(conv.height.in * conv.width.in, conv.height.out * conv.width.out);
  require(pixels < INT32_MAX / 2, pixels, " pixels are too many for its 32-bit indices");
}

void require_shared(const Problem& problem, int64_t bytes) {
  const int limit = problem.gpu().shared_memory_per_block;
  require(bytes <= limit, "a tile needs ", bytes, " bytes of shared memory, and a block may have ", limit);
}

Cost cost_of(const Problem& problem) {
  constexpr double kFlopsPerSecond = 240e12;
  const Convolution conv(problem);
  constexpr const char* kModels[] = {"stem.forward", "stem.grad_input", "stem.grad_weight"};
  const char* model = kModels[static_cast<int>(conv.direction)];
  return needs_of(conv).with_passes(cost_at(model, problem, kFlopsPerSecond), conv, problem);
}

int blocks_for(const void* kernel, int threads, int shared_bytes, const Context& context, int tiles,
               int groups) {
  device::allow_full_shared_memory(context, kernel);
  int per_multiprocessor = 0;
  OPSMITH_CUDA(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, threads, shared_bytes));
  require(per_multiprocessor > 0, "no block with ", shared_bytes, " bytes of shared memory fits this GPU");
  return std::clamp(per_multiprocessor * context.gpu().multiprocessors / groups, 1, tiles);
}

}  // namespace opsmith::conv::stem
