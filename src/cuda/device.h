#pragma once

#include <string>

#include "opsmith/context.h"
#include "opsmith/error.h"

namespace opsmith {

/// Says why there is no GPU and what to do about it. The text is empty if there is one.
const std::string& why_no_gpu();

/// Makes a device current for a scope. Every call of the CUDA runtime needs one, or the runtime may create a
/// context on whichever GPU is current. The thread is left as it was found, with or without a context.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool pushed_ = false;
};

/// A DeviceGuard that also lets this thread make the calls (allocating, waiting, creating a library handle)
/// that would otherwise invalidate a graph capture on any thread. They aren't captured.
class OutsideCapture {
 public:
  explicit OutsideCapture(Device device);
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture();

 private:
  DeviceGuard guard_;
  int previous_ = -1;
};

/// Runs the body of a destructor, which a garbage collector may call on any thread and during any capture.
template <class Release>
void release_on(Device device, const Release& release) noexcept {
  try {
    const OutsideCapture outside(device);
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // CUDA is shutting down or the context is broken, so the resource is freed with the context.
  }
}

/// Waits for all of a GPU's streams without invalidating a graph capture.
void wait_for_device(Device device);

/// Makes future work on `waiter` wait for the work that is now queued on `source`. No stream joins a capture.
/// If only `waiter` is being captured, the host waits. If only `source` is, nothing waits, since its work
/// isn't running.
void order_streams(Device device, Stream source, Stream waiter);

}  // namespace opsmith
