#include <algorithm>
#include <bit>

#include "opsmith/cuda/launch.h"
#include "opsmith/element.h"
#include "passes.h"

namespace opsmith::conv {
namespace {

constexpr int kThreads = 512;
constexpr int kMostLanes = 16;  // threads that share an element
constexpr int kPartsForLane = 8;

__global__ void __launch_bounds__(kThreads)
    conv_reduce_partials(const __grid_constant__ StridedIndexer<2> indexer, int64_t elements, int parts,
                         int lanes, const float* partials, void* weight, DType dtype) {
  __shared__ float totals[kThreads];
  const int width = kThreads / lanes;
  const int first_part = threadIdx.x / width;
  const int64_t element = int64_t{blockIdx.x} * width + threadIdx.x % width;
  int64_t offsets[2];
  indexer.locate(element, offsets);
  device::pdl_wait();

  float total = 0;
  if (element < elements) {
#pragma unroll kPartsForLane
    for (int part = first_part; part < parts; part += lanes) total += partials[part * elements + element];
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (first_part > 0 || element >= elements) return;
  for (int lane = 1; lane < lanes; ++lane) total += totals[lane * width + threadIdx.x];
  store_as(weight, dtype, offsets[1], total);
}

Dims partial_strides(const Dims& shape) {
  const int64_t tap = shape[0] * shape[1];
  return {1, shape[0], 0, tap * shape[4], tap};
}

}  // namespace

PartialSums::PartialSums(const Layout& weight, int parts, Planner& planner)
    : PartialSums(weight, partial_strides(weight.shape), parts, planner) {}

PartialSums::PartialSums(const Layout& weight, const Dims& strides, int parts, Planner& planner)
    : indexer_(weight.shape, {strides, weight.strides}),
      dtype_(weight.dtype),
      parts_(parts),
      partials_(planner.reserve(parts * weight.numel() * sizeof(float))) {
  planner.note("a second pass adds up ", parts, " partial sums");
}

void PartialSums::run(const Context& context, void* weight) const {
  const int64_t elements = indexer_.steps();
  const int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(parts_, kPartsForLane)), kMostLanes);
  device::launch(context, {ceil_div(elements, kThreads / lanes), kThreads}, conv_reduce_partials, indexer_,
                 elements, parts_, lanes, partials(context), weight, dtype_);
}

}  // namespace opsmith::conv
