#include "operands.h"

#include <deque>

#include "cuda/device.h"
#include "cuda/event.h"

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
    const OutsideCapture outside(queue.front().device);
    if (!wait && !queue.front().done.reached()) return;
    // Taken out first, because releasing an array can run Python code that calls us.
    const InFlight oldest = std::move(queue.front());
    queue.pop_front();
    if (wait) OPSMITH_CUDA(cudaEventSynchronize(oldest.done.get()));
  }
}

std::string first_line(const nb::python_error& error) {
  const std::string message = nb::str(error.value()).c_str();
  return message.substr(0, message.find('\n'));
}

/// Puts the operator's and the argument's names before the errors of `view()`.
template <class View>
Imported named(const char* op, const char* name, const View& view) {
  try {
    return view();
  } catch (const WrongType& error) {
    throw WrongType(op, ": ", name, " ", error.what());
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(op, ": ", name, " ", error.what());
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_ValueError)) throw InvalidArgument(op, ": ", name, " ", first_line(error));
    // JAX's tracers have only half of the protocol.
    if (!error.matches(nb::make_tuple(nb::handle(PyExc_BufferError), nb::handle(PyExc_RuntimeError),
                                      nb::handle(PyExc_AttributeError))))
      throw;
    throw WrongType(op, ": ", name, " can't be viewed as a dense tensor: ", first_line(error));
  }
}

}  // namespace

TensorView Operands::add(nb::handle array, const char* name, bool will_write, Gradients gradients) {
  const Framework& owner = Framework::of(array, op_, name);
  const bool in_step = !framework_ || (&owner == framework_ && owner.orders_memory());
  Imported imported = named(
      op_, name, [&] { return owner.view(array, in_step ? nullptr : &context_, will_write, gradients); });
  if (!framework_) {
    framework_ = &owner;
    context_ = {.device = imported.view.device, .stream = owner.stream(imported.view.device)};
  }
  if (context_.device.is_cuda() &&
      !(owner.orders_memory() && (in_step || owner.stream(context_.device) == context_.stream))) {
    unordered_.push_back(imported.capsule ? imported.capsule : nb::borrow(array));
  } else if (imported.capsule) {
    temporaries_.push_back(std::move(imported.capsule));
  }
  if (will_write) written_.push_back({&owner, array});
  return imported.view;
}

void Operands::lead_by_default(Device device) {
  if (framework_) return;
  framework_ = &Framework::own();
  context_ = own_context(device);
}

void Operands::finish() {
  for (const auto& [owner, array] : written_) {
    owner->mark_written(array);
    if (owner->is_own() || owner->orders_memory()) {
      order_streams(context_.device, context_.stream, owner->stream(context_.device));
    } else {
      synchronize(context_);  // there is no other way to tell this owner when the result is ready
    }
  }
  if ((unordered_.empty() && in_flight().empty()) || context_.capturing()) return;
  release_finished(false);
  if (unordered_.empty()) return;
  const DeviceGuard guard(context_.device);
  Event done;
  done.record(context_.stream);
  in_flight().push_back({context_.device, std::move(done), std::move(unordered_)});
}

void release_operands() { release_finished(true); }

}  // namespace opsmith::python
