#include "opsmith/format_memory.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "cuda/device.h"

namespace opsmith {

Tensor format_memory(int64_t bytes, Device device) {
  const Layout layout(DType::uint8, device, {bytes});
  if (!device.is_cuda()) return Tensor::empty(layout);
  const OutsideCapture outside(device);
  void* memory = nullptr;
  OPSMITH_CUDA(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)));
  const auto release = [device](void* block) { release_on(device, [&] { OPSMITH_CUDA(cudaFree(block)); }); };
  return {{layout, memory}, std::shared_ptr<void>(memory, release)};
}

Tensor upload(const void* data, int64_t bytes, Device device) {
  Tensor copy = format_memory(bytes, device);
  const Context context = own_context(device);
  copy_span({{DType::uint8, Device::cpu(), {bytes}}, const_cast<void*>(data)}, copy, context.stream);
  synchronize(context);
  return copy;
}

}  // namespace opsmith
