#pragma once

namespace opsmith::device {

/// Adjacent elements, aligned so that they move up to 16 bytes at a time.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T values[kWidth];
};

}  // namespace opsmith::device
