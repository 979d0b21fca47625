#include "opsmith/cuda/launch.h"

#include <limits>
#include <unordered_map>

#include "cuda/device.h"
#include "cuda/driver.h"

namespace opsmith::device {
namespace {

struct Function {
  /// The driver's handle, which serves every device. Launching by it skips the runtime's look-ups.
  cudaKernel_t handle = nullptr;
  /// The architecture that its code for Hopper was compiled for, or 0 until it is launched there.
  int ptx_version = 0;
};

const Function& function_of(const Context& context, const void* kernel) {
  thread_local std::unordered_map<const void*, Function> functions;
  Function& function = functions[kernel];
  if (!function.handle) OPSMITH_CUDA(cudaGetKernel(&function.handle, kernel));
  if (function.ptx_version == 0 && context.gpu().hopper) {
    const OutsideCapture outside(context.device);
    cudaFuncAttributes attributes{};
    OPSMITH_CUDA(cudaFuncGetAttributes(&attributes, kernel));
    function.ptx_version = attributes.ptxVersion;
  }
  return function;
}

void launch_on_current_device(const Context& context, const Grid& grid, CompiledKernel kernel,
                              const void** arguments) {
  expect<Error>(grid.blocks <= std::numeric_limits<int32_t>::max(), "a grid of ", grid.blocks,
                " blocks is too large");
  static const auto launch_kernel = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                        .gridDimY = 1,
                        .gridDimZ = 1,
                        .blockDimX = static_cast<unsigned>(grid.threads),
                        .blockDimY = 1,
                        .blockDimZ = 1,
                        .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                        .hStream = context.stream,
                        .attrs = attributes};
  if (kernel.has_pdl_wait && context.gpu().hopper) {
    CUlaunchAttribute& pdl = attributes[config.numAttrs++];
    pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    pdl.value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  // The driver numbers its errors as the runtime does.
  check_cuda(launch_kernel(&config, reinterpret_cast<CUfunction>(const_cast<void*>(kernel.handle)),
                           const_cast<void**>(arguments), nullptr),
             "cuLaunchKernelEx");
}

}  // namespace

void allow_full_shared_memory(const Context& context, const void* kernel) {
  cudaFuncAttributes attributes{};
  OPSMITH_CUDA(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = context.gpu().shared_memory_per_block - static_cast<int>(attributes.sharedSizeBytes);
  OPSMITH_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

void allow_full_shared_memory(const Context& context, CompiledKernel kernel) {
  allow_full_shared_memory(context, kernel.handle);  // the runtime takes a cudaKernel_t in a function's place
}

void launch_untyped(const Context& context, const Grid& grid, const void* kernel, const void** arguments) {
  const DeviceGuard guard(context.device);
  const Function& function = function_of(context, kernel);
  // Code compiled for less than sm_90 has no instruction to wait with, whichever GPU runs it.
  launch_on_current_device(context, grid, {function.handle, function.ptx_version >= 90}, arguments);
}

void launch_untyped(const Context& context, const Grid& grid, CompiledKernel kernel, const void** arguments) {
  const DeviceGuard guard(context.device);
  launch_on_current_device(context, grid, kernel, arguments);
}

}  // namespace opsmith::device
