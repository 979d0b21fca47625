#include "opsmith/tensor.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>

#include "core/overlap.h"
#include "cuda/device.h"
#include "cuda/graph.h"
#include "cuda/pool.h"
#include "opsmith/format_memory.h"

namespace opsmith {
namespace {

std::shared_ptr<void> allocate(const Context& context, int64_t bytes) {
  if (context.capturing()) {
    // Memory from the pool would exist only while the graph runs.
    const auto block = std::make_shared<Tensor>(format_memory(bytes, context.device));
    keep_for_graph(context, block);
    return {block, block->data};
  }
  PoolAllocator pool(context.device, context.stream);
  return {pool.allocate(bytes), [pool](void* block) mutable { pool.release(block); }};
}

}  // namespace

Tensor Tensor::empty(const Layout& layout, Stream stream) {
  const Span span = span_of(layout);
  const int64_t lead = round_up(-span.begin, kMaxAlignment) + layout.alignment % kMaxAlignment;
  std::shared_ptr<void> memory = allocate({.device = layout.device, .stream = stream}, lead + span.end);
  const TensorView view(layout, static_cast<char*>(memory.get()) + lead);
  return {view, std::move(memory)};
}

Tensor Tensor::to(Device target) const {
  Layout moved = *this;
  moved.device = target;
  moved.alignment = kMaxAlignment;
  Tensor copy = empty(moved);
  if (device != target) synchronize(own_context(device));
  const Context context = own_context(target.is_cuda() ? target : device);
  copy_span(*this, copy, context.stream);
  synchronize(context);
  return copy;
}

Tensor format_memory(int64_t bytes, Device device) {
  const Layout layout(DType::uint8, device, {bytes});
  if (!device.is_cuda()) return Tensor::empty(layout);
  const OutsideCapture outside(device);
  void* memory = nullptr;
  OPSMITH_CUDA(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)));
  const auto release = [device](void* block) { release_on(device, [&] { OPSMITH_CUDA(cudaFree(block)); }); };
  return {{layout, memory}, std::shared_ptr<void>(memory, release)};
}

Tensor upload(const void* data, int64_t bytes, Device device) {
  Tensor copy = format_memory(bytes, device);
  const Context context = own_context(device);
  copy_span({{DType::uint8, Device::cpu(), {bytes}}, const_cast<void*>(data)}, copy, context.stream);
  synchronize(context);
  return copy;
}

void copy_span(const TensorView& from, const TensorView& to, Stream stream) {
  expect(from.dtype == to.dtype && from.shape == to.shape && from.strides == to.strides, "can't copy ",
         static_cast<const Layout&>(from), " to ", static_cast<const Layout&>(to));
  const Span span = span_of(from);
  if (span.bytes() == 0) return;
  const char* source = from.as<char>() + span.begin;
  char* target = to.as<char>() + span.begin;
  if (!from.device.is_cuda() && !to.device.is_cuda()) {
    std::memcpy(target, source, span.bytes());
    return;
  }
  const OutsideCapture outside(to.device.is_cuda() ? to.device : from.device);
  if (from.device.is_cuda() && to.device.is_cuda() && from.device != to.device) {
    // A plain copy can't reach another GPU's pool.
    OPSMITH_CUDA(
        cudaMemcpyPeerAsync(target, to.device.index, source, from.device.index, span.bytes(), stream));
  } else {
    OPSMITH_CUDA(cudaMemcpyAsync(target, source, span.bytes(), cudaMemcpyDefault, stream));
  }
}

}  // namespace opsmith
