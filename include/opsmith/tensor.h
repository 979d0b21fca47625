#pragma once

#include <memory>

#include "opsmith/context.h"

namespace opsmith {

/// Opsmith's own stream on a device (null for the CPU). Its Tensors are allocated and freed in its order.
Stream own_stream(Device device);
/// A context on that stream.
inline Context own_context(Device device) { return {.device = device, .stream = own_stream(device)}; }
/// Waits for the work queued on the context's stream.
void synchronize(const Context& context);

/// A TensorView that keeps its memory alive. Copies share the memory.
class Tensor : public TensorView {
 public:
  Tensor() = default;
  Tensor(const TensorView& view, std::shared_ptr<void> owner) : TensorView(view), owner_(std::move(owner)) {}

  /// Uninitialised memory for any layout, with exactly the layout's alignment if that is under the maximum.
  /// On a GPU it comes from Opsmith's pool and is freed in the order of `stream`, which must outlive it.
  static Tensor empty(const Layout& layout, Stream stream);
  static Tensor empty(const Layout& layout) { return empty(layout, own_stream(layout.device)); }

  /// A copy with the same strides on `device`, which is ready on return.
  Tensor to(Device device) const;

  bool read_only = false;  ///< the memory is borrowed from an owner that forbids writing

 private:
  std::shared_ptr<void> owner_;
};

/// Copies between tensors of equal dtype, shape and strides on any devices, the gaps between elements too.
void copy_span(const TensorView& from, const TensorView& to, Stream stream);

}  // namespace opsmith
