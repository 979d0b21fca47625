#pragma once

#include <initializer_list>

#include "opsmith/dtype.h"

namespace opsmith {

inline constexpr int kMaxRank = 16;
/// No kernel gains from more, so larger alignments count as this one and share its plans.
inline constexpr int kMaxAlignment = 16;

/// A shape or a list of strides, held inline. Negative indices count from the end.
class Dims {
 public:
  // Only the values in use are ever written or copied: every call builds dozens of these.
  OPSMITH_HOST_DEVICE Dims() {}  // NOLINT(modernize-use-equals-default)
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last);
  OPSMITH_HOST_DEVICE Dims(const Dims& other) { *this = other; }
  OPSMITH_HOST_DEVICE Dims& operator=(const Dims& other) {
    size_ = other.size_;
    for (int i = 0; i < size_; ++i) values_[i] = other.values_[i];
    return *this;
  }

  OPSMITH_HOST_DEVICE int size() const { return size_; }
  OPSMITH_HOST_DEVICE int64_t operator[](int i) const { return values_[i < 0 ? i + size_ : i]; }
  OPSMITH_HOST_DEVICE int64_t& operator[](int i) { return values_[i < 0 ? i + size_ : i]; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }

  void push_back(int64_t value);
  /// All but the last `count` values.
  Dims drop_last(int count) const { return {begin(), count < size_ ? end() - count : begin()}; }
  int64_t product() const;
  bool operator==(const Dims& other) const;

 private:
  int size_ = 0;
  int64_t values_[kMaxRank];
};
void write(Text& text, const Dims& dims);

/// The shape that both broadcast to, as in PyTorch. False if there is none.
bool broadcast(const Dims& a, const Dims& b, Dims& result);

enum class DeviceKind : uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::cuda, index}; }
  bool is_cuda() const { return kind == DeviceKind::cuda; }
  bool operator==(const Device&) const = default;
};
void write(Text& text, Device device);

/// All of a tensor but its address. Strides count elements, and may be zero or negative.
struct Layout {
  DType dtype = DType::float32;
  Device device;
  Dims shape;
  Dims strides;
  int alignment = kMaxAlignment;  ///< of the first element, in bytes

  Layout() {}  // NOLINT(modernize-use-equals-default): `Layout{}` must not zero the Dims
  /// Row-major and dense.
  Layout(DType dtype, Device device, const Dims& shape);
  /// A dimension of size 1 gets its row-major stride, since frameworks leave that one arbitrary.
  Layout(DType dtype, Device device, const Dims& shape, const Dims& strides);

  int rank() const { return shape.size(); }
  int64_t numel() const { return shape.product(); }
  int64_t bytes() const { return numel() * size_of(dtype); }
  bool contiguous() const;
  /// The strides with which this tensor reads as one of shape `target`: 0 where it is broadcast.
  Dims broadcast_strides(const Dims& target) const;
  /// Whether the tensor broadcasts to exactly `target`.
  bool expands_to(const Dims& target) const;
};
void write(Text& text, const Layout& layout);

/// A tensor whose memory belongs to someone else.
struct TensorView : Layout {
  void* data = nullptr;

  TensorView() {}  // NOLINT(modernize-use-equals-default): as Layout's
  TensorView(const Layout& layout, void* data);

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace opsmith
