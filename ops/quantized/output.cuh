// The epilogue of the layer's kernels for tensor cores.
#pragma once

#include "layer.h"
#include "opsmith/cuda/row_store.cuh"

namespace opsmith::quantized {

using Four = device::RowStore<4>::Acc;

/// Finishes four adjacent features of one row, skipping any that are out of bounds.
__device__ inline void store_four(const LayerCall& call, const device::RowStore<4>& store, BatchIndex batch,
                                  int row, int feature, Four sums) {
  if (call.factor.data && feature < call.gemm.n) {
    const int last = min(4, static_cast<int>(call.gemm.n) - feature) - 1;
    device::with_element(call.factor, batch, row, feature, [&](const auto* first) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.values[i] *= static_cast<float>(first[min(i, last) * call.factor.column_stride]);
    });
  }
  store(call.gemm, batch, row, feature, sums);
}

}  // namespace opsmith::quantized
