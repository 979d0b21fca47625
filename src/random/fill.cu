#include <algorithm>
#include <cfloat>

#include "core/overlap.h"
#include "cuda/device.h"
#include "opsmith/error.h"
#include "random/draw.h"

namespace opsmith {
namespace {

using random::Range;

Range range_of(DType dtype) {
  constexpr Range kDouble{-DBL_MAX, DBL_MAX, -1022, 1023, 52};
  constexpr Range kFloat{-FLT_MAX, FLT_MAX, -126, 127, 23};
  constexpr Range kRanges[kDTypeCount] = {
      kDouble,
      kFloat,
      {-65504, 65504, -14, 15, 10},
      {-0x1.fep127, 0x1.fep127, -126, 127, 7},
      {-448, 448, -6, 8, 3},
      {-57344, 57344, -14, 15, 2},
      {-128, 127, 0, 6, 0},
      {0, 255, 0, 7, 0},
      {-0x1p31, 0x1p31 - 1, 0, 30, 0},
      {-0x1p63, 0x1p63, 0, 62, 0},
      {0, 1, 0, 0, 0},
      kFloat,
      kDouble,
  };
  return kRanges[static_cast<int>(dtype)];
}

struct Job {
  void* data;
  int64_t count;
  Dims shape;  ///< empty if the tensor is contiguous
  Dims strides;
  Distribution distribution;
  Range range;
  uint64_t seed;

  template <class T>
  OPSMITH_HOST_DEVICE void write(int64_t index) const {
    int64_t offset = shape.size() == 0 ? index : 0;
    int64_t rest = index;
    for (int i = shape.size() - 1; i >= 0; --i) {
      offset += rest % shape[i] * strides[i];
      rest /= shape[i];
    }
    static_cast<T*>(data)[offset] = random::element<T>(distribution, range, seed, index);
  }
};

template <class T>
__global__ void fill_kernel(const __grid_constant__ Job job) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < job.count; i += step) job.write<T>(i);
}

void validate(const Distribution& d) {
  using Kind = Distribution::Kind;
  if (d.kind == Kind::constant) return;
  expect(std::isfinite(d.first) && std::isfinite(d.second),
         "a distribution's parameters must be finite, not ", d.first, " and ", d.second);
  if (d.kind == Kind::normal)
    return expect(d.second >= 0, "the deviation is ", d.second, ", but can't be negative");
  if (d.kind == Kind::special_values)
    return expect(d.first >= 0 && d.first <= 1, "share is ", d.first, ", not in [0, 1]");
  expect(d.first <= d.second, "low is ", d.first, ", which is above high, ", d.second);
  expect(d.kind == Kind::uniform || (d.first == std::floor(d.first) && d.second == std::floor(d.second)),
         "low and high must be whole numbers, not ", d.first, " and ", d.second);
}

}  // namespace

void fill(const TensorView& tensor, const Distribution& distribution, uint64_t seed, Stream stream) {
  validate(distribution);
  expect(!overlaps_itself(tensor), "can't fill a tensor that overlaps itself: shape ", tensor.shape,
         ", strides ", tensor.strides);
  const Job job{tensor.data,
                tensor.numel(),
                tensor.contiguous() ? Dims() : tensor.shape,
                tensor.strides,
                distribution,
                range_of(tensor.dtype),
                seed};
  if (job.count == 0) return;
  const DeviceGuard guard(tensor.device);
  visit(tensor.dtype, [&]<class T>(std::type_identity<T>) {
    if (tensor.device.is_cuda()) {
      constexpr int kThreads = 256;
      const int64_t blocks = std::min<int64_t>(ceil_div(job.count, kThreads), 1 << 16);
      fill_kernel<T><<<blocks, kThreads, 0, stream>>>(job);
      OPSMITH_CUDA(cudaGetLastError());
    } else {
      for (int64_t i = 0; i < job.count; ++i) job.write<T>(i);
    }
  });
}

}  // namespace opsmith
