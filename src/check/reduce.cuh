// One pass over many elements that leaves a few figures, the same on the host and on a GPU.
#pragma once

#include <algorithm>

#include "cuda/device.h"
#include "opsmith/error.h"

namespace opsmith::check {

/// A Pass has `kFigures` figures, none negative. The first `kMaxima` are maxima and the rest are sums.
/// `pass(index, figures)` takes one element into them.
template <class Pass>
// NOLINTNEXTLINE(performance-unnecessary-value-param): a kernel takes its arguments by value
__global__ void reduce_kernel(const __grid_constant__ Pass pass, int64_t count, double* totals) {
  double figures[Pass::kFigures] = {};
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) pass(i, figures);
#pragma unroll
  for (int f = 0; f < Pass::kFigures; ++f) {
    double value = figures[f];
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      const double other = __shfl_xor_sync(~0U, value, lanes);
      value = f < Pass::kMaxima ? fmax(value, other) : value + other;
    }
    if (threadIdx.x % 32 != 0 || value == 0) continue;
    if (f < Pass::kMaxima) {  // doubles that aren't negative are ordered as their bits are
      atomicMax(reinterpret_cast<long long*>(totals + f), __double_as_longlong(value));
    } else {
      atomicAdd(totals + f, value);
    }
  }
}

/// Queues the pass. `totals` is on the context's device, and starts as zeros.
template <class Pass>
void reduce(const Context& context, const Pass& pass, int64_t count, double* totals) {
  if (count == 0) return;
  if (!context.device.is_cuda()) {
    double figures[Pass::kFigures] = {};
    for (int64_t i = 0; i < count; ++i) pass(i, figures);
    std::ranges::copy(figures, totals);
    return;
  }
  constexpr int kThreads = 256;
  constexpr int kBlocksPerMultiprocessor = 8;
  const DeviceGuard guard(context.device);
  const int64_t most = int64_t{gpu(context.device).multiprocessors} * kBlocksPerMultiprocessor;
  reduce_kernel<<<std::min(ceil_div(count, kThreads), most), kThreads, 0, context.stream>>>(pass, count,
                                                                                            totals);
  OPSMITH_CUDA(cudaGetLastError());
}

}  // namespace opsmith::check
