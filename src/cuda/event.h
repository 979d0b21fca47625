#pragma once

#include <cuda_runtime_api.h>

#include "opsmith/error.h"
#include "opsmith/vendor/handle.h"

namespace opsmith {

/// Owns a CUDA event on the current device.
class Event : public vendor::Handle<cudaEvent_t> {
 public:
  explicit Event(unsigned flags = cudaEventDisableTiming) : Handle(create(flags), destroy) {}

  void record(cudaStream_t stream) const { OPSMITH_CUDA(cudaEventRecord(get(), stream)); }

  /// Makes `waiter` wait for `source`. If `source` is being captured, `waiter` joins that capture.
  void order(cudaStream_t source, cudaStream_t waiter) const {
    record(source);
    OPSMITH_CUDA(cudaStreamWaitEvent(waiter, get()));
  }

  bool reached() const {
    const cudaError_t status = cudaEventQuery(get());
    if (status != cudaErrorNotReady) check_cuda(status, "cudaEventQuery");
    return status == cudaSuccess;
  }

 private:
  static cudaEvent_t create(unsigned flags) {
    cudaEvent_t event = nullptr;
    OPSMITH_CUDA(cudaEventCreateWithFlags(&event, flags));
    return event;
  }
  static void destroy(cudaEvent_t event) { OPSMITH_CUDA(cudaEventDestroy(event)); }
};

}  // namespace opsmith
