#pragma once

#include <string>

#include "opsmith/context.h"

namespace opsmith {

/// Why there is no GPU to use, and what to do about it; empty if there is one.
const std::string& why_no_gpu();

/// Makes a device current for a scope, and gives a new thread its CUDA context.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = -1;
};

/// For a scope, lets this thread make the one-off calls (creating a library handle, say) that a graph
/// capture in progress would otherwise fail on. They aren't captured.
class OutsideCapture {
 public:
  explicit OutsideCapture(Device device);
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture();

 private:
  int previous_ = -1;
};

/// Makes work that `waiter` gets from now on follow the work that `source` has now.
void order_streams(Device device, Stream source, Stream waiter);

}  // namespace opsmith
