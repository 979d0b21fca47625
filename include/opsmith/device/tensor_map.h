#pragma once

namespace opsmith::device {

/// A CUtensorMap, which describes a tensor to TMA. opsmith/cuda/tensor_map.h makes them.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

}  // namespace opsmith::device
