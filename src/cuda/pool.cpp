#include "cuda/pool.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/device.h"
#include "opsmith/error.h"

namespace opsmith {
namespace {

constexpr int64_t kHostAlignment = 64;  // JAX copies host arrays that have less
// Beyond this, idle memory goes back to the driver, where the frameworks' allocators can have it.
constexpr uint64_t kIdleBytesKept = 256 << 20;

cudaMemPool_t pool_of(Device device) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, cudaMemPool_t>;
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[device.index];
  if (!pool) {
    const OutsideCapture outside(device);
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device.index};
    OPSMITH_CUDA(cudaMemPoolCreate(&pool, &properties));
    uint64_t kept = kIdleBytesKept;
    OPSMITH_CUDA(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));
  }
  return pool;
}

}  // namespace

void* PoolAllocator::allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  void* memory = nullptr;
  if (!device_.is_cuda()) {
    memory = std::aligned_alloc(kHostAlignment, round_up(bytes, kHostAlignment));
  } else {
    const DeviceGuard guard(device_);
    const cudaMemPool_t pool = pool_of(device_);
    const cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool, stream_);
    if (status == cudaErrorMemoryAllocation) {
      cudaMemPoolTrimTo(pool, 0);  // it would keep all that it gathered in trying
      cudaGetLastError();
      memory = nullptr;
    } else {
      check_cuda(status, "cudaMallocFromPoolAsync");
    }
  }
  expect<OutOfMemory>(memory != nullptr, device_, " has no room for ", bytes, " bytes");
  return memory;
}

void PoolAllocator::release(void* memory) noexcept {
  if (!device_.is_cuda()) return std::free(memory);
  try {
    const DeviceGuard guard(device_);
    OPSMITH_CUDA(cudaFreeAsync(memory, stream_));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // CUDA is shutting down or the context is broken; either way the memory goes with it.
  }
}

}  // namespace opsmith
