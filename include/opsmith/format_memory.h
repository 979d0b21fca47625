// Memory for what is prepared once and then used on any stream.
#pragma once

#include <vector>

#include "opsmith/tensor.h"

namespace opsmith {

/// Uninitialised bytes. Freeing them waits for the device, since their owner can't know which streams use
/// them.
Tensor format_memory(int64_t bytes, Device device);

/// Such memory with a copy of the host's data, ready on return.
Tensor upload(const void* data, int64_t bytes, Device device);
template <class T>
Tensor upload(const std::vector<T>& items, Device device) {
  return upload(items.data(), static_cast<int64_t>(items.size() * sizeof(T)), device);
}

}  // namespace opsmith
