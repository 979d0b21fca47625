#include "cuda/device.h"

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/event.h"
#include "opsmith/error.h"
#include "opsmith/tensor.h"

namespace opsmith {
namespace {

struct Inventory {
  std::vector<Gpu> gpus;
  std::string why_none;
};

Gpu query(int index) {
  cudaDeviceProp properties{};
  OPSMITH_CUDA(cudaGetDeviceProperties(&properties, index));
  const char* hidden = std::getenv("OPSMITH_HIDE_HOPPER");
  const int capability = properties.major * 10 + properties.minor;
  return {.name = Text(static_cast<const char*>(properties.name)),
          .capability = capability,
          .multiprocessors = properties.multiProcessorCount,
          .shared_memory_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
          .l2_bytes = properties.l2CacheSize,
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .hopper = capability == 90 && !(hidden && std::string_view(hidden) == "1")};
}

Inventory take_inventory() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    const bool driver = status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary;
    return {.why_none = driver ? "no NVIDIA driver for CUDA 13 was found: install release 580 or later"
                               : cudaGetErrorString(status)};
  }
  Inventory inventory;
  for (int i = 0; i < count; ++i) inventory.gpus.push_back(query(i));
  return inventory;
}

const Inventory& inventory() {
  static const Inventory& instance = *new Inventory(take_inventory());
  return instance;
}

}  // namespace

void check_cuda(int status, const char* what) {
  if (status == cudaSuccess) return;
  const auto error = static_cast<cudaError_t>(status);
  cudaGetLastError();  // reported here, so it must not fail the caller's next launch too
  if (error == cudaErrorMemoryAllocation) throw OutOfMemory("the GPU is out of memory in ", what);
  throw Error(what, " failed: ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")");
}

int gpu_count() { return static_cast<int>(inventory().gpus.size()); }

const std::string& why_no_gpu() { return inventory().why_none; }

const Gpu& gpu(Device device) {
  expect<Error>(device.is_cuda(), "a GPU's properties were asked of the CPU");
  const auto& [gpus, why_none] = inventory();
  if (device.index >= 0 && device.index < std::ssize(gpus)) return gpus[device.index];
  expect<Error>(!gpus.empty(), "there is no ", device, ": ", why_none);
  throw Error("there is no ", device, ": found ", gpus.size(), " GPU(s)");
}

bool Context::capturing() const {
  // The legacy stream can't be captured, and asking about it would disturb a capture elsewhere.
  if (!device.is_cuda() || !stream || stream == cudaStreamLegacy) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  OPSMITH_CUDA(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

DeviceGuard::DeviceGuard(Device device) {
  if (!device.is_cuda()) return;
  // The runtime binds a context lazily, but driver calls such as tensor-map encoding need it at once.
  thread_local bool has_context = false;
  gpu(device);
  int current = 0;
  OPSMITH_CUDA(cudaGetDevice(&current));
  if (current == device.index && has_context) return;
  OPSMITH_CUDA(cudaSetDevice(device.index));
  has_context = true;
  if (current != device.index) previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0 && cudaSetDevice(previous_) != cudaSuccess) cudaGetLastError();
}

OutsideCapture::OutsideCapture(Device device) {
  if (!device.is_cuda()) return;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  OPSMITH_CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
  previous_ = mode;
}

OutsideCapture::~OutsideCapture() {
  if (previous_ < 0) return;
  auto mode = static_cast<cudaStreamCaptureMode>(previous_);
  if (cudaThreadExchangeStreamCaptureMode(&mode) != cudaSuccess) cudaGetLastError();
}

Stream own_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  static std::mutex mutex;
  static auto& streams = *new std::map<int, Stream>;
  const std::lock_guard lock(mutex);
  Stream& stream = streams[device.index];
  if (!stream) {
    const DeviceGuard guard(device);
    OPSMITH_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  return stream;
}

void synchronize(const Context& context) {
  if (!context.device.is_cuda()) return;
  const DeviceGuard guard(context.device);
  OPSMITH_CUDA(cudaStreamSynchronize(context.stream));
}

void order_streams(Device device, Stream source, Stream waiter) {
  if (!device.is_cuda() || source == waiter) return;
  const DeviceGuard guard(device);
  Event event;
  event.record(source);
  OPSMITH_CUDA(cudaStreamWaitEvent(waiter, event.get()));
}

}  // namespace opsmith
