#include "opsmith/device/launch.h"

#include <limits>

#include "opsmith/error.h"

namespace opsmith::device {

void allow_full_shared_memory(const Context& context, const void* kernel) {
  cudaFuncAttributes attributes{};
  OPSMITH_CUDA(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = context.gpu().shared_memory_per_block - static_cast<int>(attributes.sharedSizeBytes);
  OPSMITH_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

void launch_untyped(const Context& context, const Grid& grid, const void* kernel, const void** arguments) {
  expect<Error>(grid.blocks <= std::numeric_limits<int32_t>::max(), "a grid of ", grid.blocks,
                " blocks is too large");
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                            .stream = context.stream,
                            .attrs = attributes};
  // Later GPUs run our sm_80 PTX, which has no instruction to wait with.
  if (context.gpu().hopper) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  OPSMITH_CUDA(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

}  // namespace opsmith::device
