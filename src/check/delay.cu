#include <chrono>
#include <thread>

#include "check/delay.h"
#include "cuda/device.h"
#include "opsmith/error.h"

namespace opsmith::check {
namespace {

/// Spent on the host, so that other processes have the GPU meanwhile.
constexpr std::chrono::microseconds kLaunchTime{1500};
/// Spent on the GPU, since those processes may have kept it from our other streams until now.
constexpr int64_t kHeadStartCycles = 100'000;

__global__ void give_head_start() {
  const int64_t began = clock64();
  while (clock64() - began < kHeadStartCycles) __nanosleep(1000);
}

}  // namespace

void delay_stream(const Context& context) {
  const DeviceGuard guard(context.device);
  // Loading a kernel waits for the device, so a first launch behind the pause would use it up.
  cudaFuncAttributes loaded;
  OPSMITH_CUDA(cudaFuncGetAttributes(&loaded, give_head_start));
  const cudaHostFn_t pause = [](void*) { std::this_thread::sleep_for(kLaunchTime); };
  OPSMITH_CUDA(cudaLaunchHostFunc(context.stream, pause, nullptr));
  give_head_start<<<1, 1, 0, context.stream>>>();
  OPSMITH_CUDA(cudaGetLastError());
}

}  // namespace opsmith::check
