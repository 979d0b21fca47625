#include "check/shared_memory.h"
#include "cuda/device.h"
#include "opsmith/cuda/launch.h"

namespace opsmith::check {
namespace {

constexpr int kThreads = 256;
/// A block stays this long, so that no SM takes a second block before each has had one.
constexpr int64_t kStayCycles = 10'000;

__global__ void fill_shared(uint32_t word, int words) {
  extern __shared__ uint32_t shared[];
  const int64_t began = clock64();
  for (int i = threadIdx.x; i < words; i += kThreads) static_cast<volatile uint32_t*>(shared)[i] = word;
  while (clock64() - began < kStayCycles) __nanosleep(200);
}

}  // namespace

void fill_shared_memory(const Context& context, uint8_t byte) {
  const DeviceGuard guard(context.device);
  device::allow_full_shared_memory(context, reinterpret_cast<const void*>(fill_shared));
  const int bytes = context.gpu().shared_memory_per_block;
  fill_shared<<<context.gpu().multiprocessors, kThreads, bytes, context.stream>>>(byte * 0x01010101U,
                                                                                  bytes / 4);
  OPSMITH_CUDA(cudaGetLastError());
}

}  // namespace opsmith::check
