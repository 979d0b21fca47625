#include "operands.h"

#include <deque>

#include "core/messages.h"
#include "cuda/device.h"
#include "cuda/event.h"
#include "cuda/graph.h"

namespace opsmith::python {
namespace {

struct InFlight {
  Device device;
  Event done;
  std::vector<nb::object> arrays;
};

/// Oldest first. Guarded by the GIL.
std::deque<InFlight>& in_flight() {
  static auto& queue = *new std::deque<InFlight>;
  return queue;
}

void release_finished(bool wait) {
  auto& queue = in_flight();
  while (!queue.empty()) {
    // Released after the guard and outside the queue, because that can run Python code that calls us.
    std::vector<nb::object> arrays;
    const OutsideCapture outside(queue.front().device);
    if (!wait && !queue.front().done.reached()) return;
    if (wait) OPSMITH_CUDA(cudaEventSynchronize(queue.front().done.get()));
    arrays.swap(queue.front().arrays);
    queue.pop_front();
  }
}

std::string first_line(const nb::python_error& error) {
  const std::string message = nb::str(error.value()).c_str();
  return message.substr(0, message.find('\n'));
}

}  // namespace

Imported view_argument(const Framework& owner, nb::handle array, const char* op, const char* name,
                       bool will_write, Gradients gradients) {
  try {
    return prefix_errors([&] { return owner.view(array, will_write, gradients); }, op, ": ", name, " ");
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_ValueError)) throw InvalidArgument(op, ": ", name, " ", first_line(error));
    // JAX's tracers have only half of the protocol.
    if (!error.matches(nb::make_tuple(nb::handle(PyExc_BufferError), nb::handle(PyExc_RuntimeError),
                                      nb::handle(PyExc_AttributeError))))
      throw;
    throw WrongType(op, ": ", name, " can't be viewed as a dense tensor: ", first_line(error));
  }
}

TensorView Operands::add(nb::handle array, const char* name, bool will_write, Gradients gradients) {
  const Framework& owner = Framework::of(array, op_, name);
  Imported imported = view_argument(owner, array, op_, name, will_write, gradients);
  if (!framework_) lead(owner, imported.view.device);
  if (&owner != framework_) join_capture();
  expect(!imported.copied || !context_.capturing(), op_, ": ", name,
         " is exported only as a copy, so a captured graph can't follow it");
  const Stream stream = &owner == framework_ ? leading_stream_ : owner.stream(context_.device);
  order_streams(context_.device, stream, context_.stream);
  if (will_write || imported.capsule || !owner.has_graph_pools() || stream != context_.stream) {
    operands_.push_back({&owner, array, imported.capsule ? std::move(imported.capsule) : nb::borrow(array),
                         stream, will_write});
  }
  return imported.view;
}

void Operands::lead_by_default(Device device) {
  if (!framework_) lead(Framework::own(), device);
}

void Operands::lead(const Framework& owner, Device device) {
  framework_ = &owner;
  leading_stream_ = owner.stream(device);
  context_ = {.device = device, .stream = leading_stream_};
  if (!owner.orders_memory()) join_capture();
}

void Operands::join_capture() {
  if (context_.capturing()) return;
  if (const Stream captured = capturing_stream(context_.device)) {
    order_streams(context_.device, context_.stream, captured);
    context_.stream = captured;
  }
}

bool Operands::needs_graph_memory() const {
  return !(framework_->has_graph_pools() && leading_stream_ == context_.stream) && context_.capturing();
}

nb::object Operands::allocate(const Layout& layout, TensorView& view, nb::handle empty) {
  nb::object array = framework_->allocate(layout, view, empty);
  order_streams(context_.device, leading_stream_, context_.stream);
  if (needs_graph_memory()) keep_for_graph(context_, to_shared(array));
  return array;
}

void* Operands::allocate_workspace(int64_t bytes, nb::handle empty) {
  if (!empty && needs_graph_memory()) return graph_workspace(context_, bytes);
  TensorView view;
  workspace_ = allocate({DType::uint8, context_.device, {bytes}}, view, empty);
  return view.data;
}

void Operands::finish() {
  const bool capturing = !operands_.empty() && context_.capturing();
  std::vector<nb::object> unordered;
  for (auto& [owner, array, memory, stream, written] : operands_) {
    if (written) owner->mark_written(array);
    if (!context_.device.is_cuda()) continue;
    if (owner->is_own() || owner->orders_memory()) {
      // An input's owner waits too, since it may go on to overwrite the input.
      order_streams(context_.device, context_.stream, stream);
    } else if (written && !capturing) {
      synchronize(context_);  // there is no other way to tell this owner when the result is ready
    }
    if (stream == context_.stream && (capturing ? owner->has_graph_pools() : owner->orders_memory()))
      continue;
    if (capturing) {
      keep_for_graph(context_, to_shared(memory));
    } else {
      unordered.push_back(std::move(memory));
    }
  }
  release_finished(false);
  if (unordered.empty()) return;
  const DeviceGuard guard(context_.device);
  Event done;
  done.record(context_.stream);
  in_flight().push_back({context_.device, std::move(done), std::move(unordered)});
}

void release_operands() { release_finished(true); }

}  // namespace opsmith::python
