#pragma once

#include "opsmith/view.h"

struct CUstream_st;

namespace opsmith {

using Stream = CUstream_st*;  ///< cudaStream_t

/// What a kernel may want to know of a GPU.
struct Gpu {
  Text name;
  int capability = 0;  ///< 90 for an H100, 86 for an RTX 3090
  int multiprocessors = 0;
  int shared_memory_per_block = 0;  ///< the opt-in limit, in bytes
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;
  bool hopper = false;  ///< whether sm_90a kernels may run; OPSMITH_HIDE_HOPPER=1 clears it
};

/// 0 when there is no GPU or no driver.
int gpu_count();
/// Throws an Error that says what is missing if there is no such GPU.
const Gpu& gpu(Device device);

/// A source of memory that is ordered on the caller's stream: what `release` takes back may still be in use
/// by work queued there. Memory is aligned to 256 bytes on a GPU and to 16 on the host.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
};

/// A part of a plan's workspace, reserved while planning.
struct Scratch {
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Where a call runs. The helpers in opsmith/vendor/ give the library handles that belong to it.
struct Context {
  Device device;
  Stream stream = nullptr;
  Allocator* allocator = nullptr;  ///< supplies the workspace; Opsmith's own pool if null
  void* workspace = nullptr;       ///< set by the dispatcher while a plan runs; its contents are arbitrary

  const Gpu& gpu() const { return opsmith::gpu(device); }
  /// Whether the stream is being captured into a CUDA graph.
  bool capturing() const;

  template <class T = void>
  T* scratch(Scratch part) const {
    return static_cast<T*>(static_cast<void*>(static_cast<char*>(workspace) + part.offset));
  }
};

}  // namespace opsmith
