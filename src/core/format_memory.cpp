#include "opsmith/format_memory.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "cuda/device.h"
#include "opsmith/error.h"

namespace opsmith {
namespace {

void release(void* memory, Device device) noexcept {
  try {
    const DeviceGuard guard(device);
    const OutsideCapture outside(device);
    OPSMITH_CUDA(cudaFree(memory));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // CUDA is shutting down or the context is broken; either way the memory goes with it.
  }
}

}  // namespace

Tensor format_memory(int64_t bytes, Device device) {
  const Layout layout(DType::uint8, device, {bytes});
  if (!device.is_cuda()) return Tensor::empty(layout);
  const DeviceGuard guard(device);
  const OutsideCapture outside(device);
  void* memory = nullptr;
  OPSMITH_CUDA(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)));
  return {{layout, memory}, std::shared_ptr<void>(memory, [device](void* block) { release(block, device); })};
}

Tensor upload(const void* data, int64_t bytes, Device device) {
  Tensor copy = format_memory(bytes, device);
  const Context context = own_context(device);
  copy_span({{DType::uint8, Device::cpu(), {bytes}}, const_cast<void*>(data)}, copy, context.stream);
  synchronize(context);
  return copy;
}

}  // namespace opsmith
