// Running a job's `compute<T>(element)` for each of its `elements`, with a thread for each.
#pragma once

#include <algorithm>

#include "opsmith/device/launch.h"
#include "opsmith/sparse/product.h"

namespace opsmith::sparse {

template <class T, class Job>
__global__ void __launch_bounds__(256) each_element(const __grid_constant__ Job job) {
  device::await_previous_kernel();
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < job.elements;
       i += int64_t{gridDim.x} * blockDim.x) {
    job.template compute<T>(i);
  }
}

/// On the context's device, be it the host.
template <class T, class Job>
void for_each_element(const Context& context, const Job& job) {
  if (!context.device.is_cuda()) {
    for (int64_t i = 0; i < job.elements; ++i) job.template compute<T>(i);
  } else if (job.elements > 0) {
    constexpr int64_t kMostBlocks = 1 << 20;
    device::launch(context, {std::min(ceil_div(job.elements, 256), kMostBlocks), 256}, each_element<T, Job>,
                   job);
  }
}

}  // namespace opsmith::sparse
