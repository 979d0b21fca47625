#pragma once

#include <thread>

#include "opsmith/context.h"

namespace opsmith {

/// Allocates from the host's heap, or from a stream-ordered CUDA memory pool. It must not allocate while its
/// stream is being captured.
class PoolAllocator final : public Allocator {
 public:
  PoolAllocator(Device device, Stream stream) : device_(device), stream_(stream) {}

  void* allocate(int64_t bytes) override;
  void release(void* memory) noexcept override;

 private:
  Device device_;
  Stream stream_;
  std::thread::id thread_ = std::this_thread::get_id();  ///< the thread that cudaStreamPerThread refers to
};

}  // namespace opsmith
