#pragma once

#include <thread>

#include "opsmith/context.h"

namespace opsmith {

/// Opsmith's own memory: the host's heap, or a CUDA memory pool used in the order of one stream. It must
/// not allocate while that stream is being captured.
class PoolAllocator final : public Allocator {
 public:
  PoolAllocator(Device device, Stream stream) : device_(device), stream_(stream) {}

  void* allocate(int64_t bytes) override;
  void release(void* memory) noexcept override;

 private:
  Device device_;
  Stream stream_;
  std::thread::id thread_ = std::this_thread::get_id();  ///< which says what cudaStreamPerThread means
};

}  // namespace opsmith
