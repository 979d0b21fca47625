#include "opsmith/cuda/launch.h"
#include "opsmith/element.h"
#include "passes.h"

namespace opsmith::conv {
namespace {

constexpr int kElements = 32;  // of the weight, for each block
constexpr int kLanes = 16;     // threads that share an element

__global__ void __launch_bounds__(kElements* kLanes)
    conv_reduce_partials(const __grid_constant__ StridedIndexer<2> indexer, int64_t elements, int parts,
                         const float* partials, void* weight, DType dtype) {
  __shared__ float totals[kLanes][kElements];
  const int place = threadIdx.x % kElements;
  const int first_part = threadIdx.x / kElements;
  const int64_t element = int64_t{blockIdx.x} * kElements + place;
  device::pdl_wait();

  float total = 0;
  if (element < elements) {
#pragma unroll 8
    for (int part = first_part; part < parts; part += kLanes) total += partials[part * elements + element];
  }
  totals[first_part][place] = total;
  __syncthreads();
  if (first_part > 0 || element >= elements) return;
  for (int lane = 1; lane < kLanes; ++lane) total += totals[lane][place];
  int64_t offsets[2];
  indexer.locate(element, offsets);
  store_as(weight, dtype, offsets[1], total);
}

Dims partial_strides(const Dims& shape) {
  const int64_t tap = shape[0] * shape[1];
  return {1, shape[0], 0, tap * shape[4], tap};
}

}  // namespace

PartialSums::PartialSums(const Layout& weight, int parts, Planner& planner)
    : indexer_(weight.shape, {partial_strides(weight.shape), weight.strides}),
      dtype_(weight.dtype),
      parts_(parts),
      partials_(planner.reserve(parts * weight.numel() * sizeof(float))) {
  planner.note("a second pass adds up ", parts, " partial sums");
}

void PartialSums::run(const Context& context, void* weight) const {
  const int64_t elements = indexer_.steps();
  device::launch(context, {ceil_div(elements, kElements), kElements * kLanes}, conv_reduce_partials, indexer_,
                 elements, parts_, partials(context), weight, dtype_);
}

}  // namespace opsmith::conv
