// Runs one job body on either the host or a GPU. A .cpp file gets only the host's loops.
#pragma once

#include <algorithm>

#include "opsmith/cuda/launch.h"

namespace opsmith::device {

/// The threads that share a row: adjacent lanes of a warp, or the host's one thread.
template <int kSize_>
struct Lanes {
  static constexpr int kSize = kSize_;
  int index = 0;

  /// All-reduces over the lanes. They get identical bits if `combine` commutes.
  template <class A, class Combine>
  OPSMITH_HOST_DEVICE A reduce(A value, const Combine& combine) const {
#ifdef __CUDA_ARCH__
    const uint32_t group = (~0u >> (32 - kSize)) << (threadIdx.x % 32 - index);
#pragma unroll
    for (int distance = kSize / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(group, value, distance));
#endif
    static_cast<void>(combine);
    return value;
  }
  template <class A>
  OPSMITH_HOST_DEVICE A sum(A value) const {
    return reduce(value, [](A a, A b) { return a + b; });
  }
};

#ifdef __CUDACC__
inline constexpr int kEachThreads = 256;

inline Grid grid_for_each(int64_t threads) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  return {std::min(ceil_div(threads, kEachThreads), kMaxBlocks), kEachThreads};
}

template <class T, class Job>
__global__ void __launch_bounds__(kEachThreads) each_element(const __grid_constant__ Job job) {
  pdl_wait();
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < job.elements;
       i += int64_t{gridDim.x} * blockDim.x) {
    job.template compute<T>(i);
  }
}

template <class T, int kLanes, class Job>
__global__ void __launch_bounds__(kEachThreads) each_row(const __grid_constant__ Job job) {
  constexpr int kRowsAtOnce = kEachThreads / kLanes;
  pdl_wait();
  for (int64_t row = int64_t{blockIdx.x} * kRowsAtOnce + threadIdx.x / kLanes; row < job.rows;
       row += int64_t{gridDim.x} * kRowsAtOnce) {
    job.template compute<T>(row, Lanes<kLanes>{static_cast<int>(threadIdx.x % kLanes)});
  }
}

/// Queues `job.compute<T>(row, lanes)` for each of `job.rows`.
template <class T, int kLanes, class Job>
void for_each_row(const Context& context, const Job& job) {
  if (job.rows > 0) launch(context, grid_for_each(job.rows * kLanes), each_row<T, kLanes, Job>, job);
}
#endif

template <class T, class Job>
void for_each_row_on_host(const Job& job) {
  for (int64_t row = 0; row < job.rows; ++row) job.template compute<T>(row, Lanes<1>{});
}

template <class T, class Job>
void for_each_element_on_host(const Job& job) {
  for (int64_t i = 0; i < job.elements; ++i) job.template compute<T>(i);
}

#ifdef __CUDACC__
/// Runs `job.compute<T>(i)` for each of `job.elements`, on the context's GPU or on the host.
template <class T, class Job>
void for_each_element(const Context& context, const Job& job) {
  if (!context.device.is_cuda()) return for_each_element_on_host<T>(job);
  if (job.elements > 0) launch(context, grid_for_each(job.elements), each_element<T, Job>, job);
}
#endif

}  // namespace opsmith::device
