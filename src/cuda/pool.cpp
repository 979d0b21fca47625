#include "cuda/pool.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/graph.h"

namespace opsmith {
namespace {

constexpr int64_t kHostAlignment = 64;  // JAX copies host arrays that have less
// Beyond this, idle memory goes back to the driver, where the frameworks' allocators can have it.
constexpr uint64_t kIdleBytesKept = 256 << 20;

cudaMemPool_t pool_of(Device device) {
  return once_per_gpu<cudaMemPool_t>(device, [&](cudaMemPool_t* pool) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device.index};
    OPSMITH_CUDA(cudaMemPoolCreate(pool, &properties));
    uint64_t kept = kIdleBytesKept;
    OPSMITH_CUDA(cudaMemPoolSetAttribute(*pool, cudaMemPoolAttrReleaseThreshold, &kept));
  });
}

}  // namespace

void* PoolAllocator::allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  void* memory = nullptr;
  if (!device_.is_cuda()) {
    memory = std::aligned_alloc(kHostAlignment, round_up(bytes, kHostAlignment));
  } else {
    const OutsideCapture outside(device_);
    const cudaMemPool_t pool = pool_of(device_);
    const cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool, stream_);
    if (status == cudaErrorMemoryAllocation) {
      cudaMemPoolTrimTo(pool, 0);  // the pool would keep what the failed attempt reserved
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
  release_on(device_, [&] {
    const Context context{.device = device_, .stream = stream_};
    const bool is_our_stream = stream_ != cudaStreamPerThread || std::this_thread::get_id() == thread_;
    if (is_our_stream && !context.capturing()) return OPSMITH_CUDA(cudaFreeAsync(memory, stream_));
    // The stream can't order this release. If it is being captured, its graph may also use the memory.
    keep_for_graph(context, std::shared_ptr<void>(memory, [device = device_](void* block) {
                     release_on(device, [&] {
                       wait_for_device(device);
                       OPSMITH_CUDA(cudaFree(block));
                     });
                   }));
  });
}

}  // namespace opsmith
