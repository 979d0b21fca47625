#include "host.h"

#include <cuda_runtime_api.h>

#include <numeric>

#include "cuda/device.h"

namespace opsmith::sparse {
namespace {

/// Not from the pool, which frees in the order of one stream: a matrix doesn't know which streams use it.
std::shared_ptr<void> allocate_on_gpu(int64_t bytes, Device device) {
  const DeviceGuard guard(device);
  const OutsideCapture outside(device);
  void* memory = nullptr;
  OPSMITH_CUDA(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)));
  return {memory, [device](void* block) {
            try {
              const DeviceGuard guard(device);
              const OutsideCapture outside(device);
              OPSMITH_CUDA(cudaFree(block));
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
              // CUDA is shutting down or the context is broken; either way the memory goes with it.
            }
          }};
}

}  // namespace

Tensor allocate(int64_t bytes, Device device) {
  const Layout layout(DType::uint8, device, {bytes});
  if (!device.is_cuda()) return Tensor::empty(layout);
  const std::shared_ptr<void> memory = allocate_on_gpu(bytes, device);
  return {{layout, memory.get()}, memory};
}

Tensor upload_bytes(const void* data, int64_t bytes, Device device) {
  Tensor copy = allocate(bytes, device);
  const Context context = own_context(device);
  copy_span({{DType::uint8, Device::cpu(), {bytes}}, const_cast<void*>(data)}, copy, context.stream);
  synchronize(context);
  return copy;
}

Grouped group_by(const Indices& keys, int64_t key_count) {
  Grouped grouped{Indices(key_count + 1), Indices(keys.size())};
  for (const int32_t key : keys) ++grouped.offsets[key + 1];
  std::partial_sum(grouped.offsets.begin(), grouped.offsets.end(), grouped.offsets.begin());
  // Each thread reads every key, and places only those of its own range.
  in_parallel(key_count, std::ssize(keys), [&](int64_t first, int64_t last) {
    Indices next(grouped.offsets.begin() + first, grouped.offsets.begin() + last);
    for (int32_t item = 0; item < std::ssize(keys); ++item) {
      const auto place = static_cast<uint64_t>(keys[item] - first);
      if (place < next.size()) grouped.order[next[place]++] = item;
    }
  });
  return grouped;
}

Indices expand_rows(const Indices& indptr) {
  Indices rows(indptr.back());
  for (int32_t row = 0; row + 1 < std::ssize(indptr); ++row)
    std::fill(rows.begin() + indptr[row], rows.begin() + indptr[row + 1], row);
  return rows;
}

}  // namespace opsmith::sparse
