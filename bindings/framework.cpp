#include "framework.h"

#include <unordered_map>

#include "cuda/device.h"
#include "torch_tensor.h"

namespace opsmith::python {
namespace {

const DLPackExchangeAPI* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync ? api
                                                                                                   : nullptr;
}

void expect_storage(nb::handle tensor, const DLTensor& view) {
  const int64_t missing = bytes_past_storage(tensor, view);
  expect(missing == 0, "ends ", missing, " bytes past its storage, which has been freed or shrunk");
}

}  // namespace

Framework::Framework(nb::handle type) : type_(nb::borrow(type)), is_own_(type.is(nb::type<Tensor>())) {
  const nb::object adapter = nb::module_::import_("opsmith._runtime.frameworks").attr("adapter_for")(type);
  writable_ = is_true(adapter.attr("writable"));
  has_graph_pools_ = is_true(adapter.attr("has_graph_pools"));
  resolve_ = adapter.attr("resolve");
  current_device_ = adapter.attr("current_device");
  current_stream_ = adapter.attr("current_stream");
  empty_on_cpu_ = adapter.attr("empty_on_cpu");
  empty_on_gpu_ = adapter.attr("empty_on_gpu");
  empty_on_other_gpu_ = adapter.attr("empty_on_other_gpu");
  dtype_ = adapter.attr("dtype");
  adopt_ = adapter.attr("adopt");
  mark_written_ = adapter.attr("mark_written");
  deterministic_ = adapter.attr("deterministic");
  allows_tf32_ = adapter.attr("allows_tf32");
  if (!resolve_.is_none()) exchange_ = exchange_api(type);
}

const Framework* Framework::find(nb::handle type) {
  // Guarded by the GIL. Entries hold their types, so an address never comes to mean another one.
  static auto& known = *new std::unordered_map<PyObject*, const Framework*>;
  static const Framework* last = nullptr;
  if (last && last->type_.is(type)) return last;
  if (const auto found = known.find(type.ptr()); found != known.end()) return last = found->second;
  if (!nb::hasattr(type, "__dlpack__")) return nullptr;
  const auto* framework = new Framework(type);
  return known[type.ptr()] = framework;
}

const Framework& Framework::of(nb::handle array, const char* op, const char* name) {
  const Framework* framework = find(array.type());
  expect<WrongType>(framework != nullptr, op, ": ", name, " has type ", python_type(array),
                    ", but must be a tensor or array that supports DLPack");
  return *framework;
}

const Framework& Framework::own() { return *find(nb::type<Tensor>()); }

DLTensor Framework::exchange(nb::handle array) const {
  DLTensor tensor;
  if (exchange_->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) throw nb::python_error();
  return tensor;
}

Imported Framework::view_torch(nb::handle array, bool will_write, Gradients gradients) const {
  if (!exchange_) {
    const nb::object plain = resolve_(array, will_write);
    return import_array(plain, producer_device(plain).is_cuda() ? nb::object(nb::int_(-1)) : nb::none());
  }
  // The exchange API ignores gradients and the lazy negative and conjugate bits.
  static const nb::handle is_conj = interned("is_conj");
  const DLTensor tensor = exchange(array);
  expect_storage(array, tensor);
  Imported imported{view_of(tensor)};
  if ((gradients == Gradients::refuse && requires_grad(array)) || is_negated(array) ||
      (is_complex(imported.view.dtype) && is_true(array.attr(is_conj)()))) {
    imported.capsule = resolve_(array, will_write);
    imported.view = view_of(exchange(imported.capsule));
  }
  return imported;
}

Imported Framework::view(nb::handle array, bool will_write, Gradients gradients) const {
  expect<WrongType>(writable_ || !will_write, "is an immutable ", python_type(array),
                    ", so it can't be written");
  const auto import = [&]() -> Imported {
    if (is_own_) {
      const auto& tensor = nb::cast<const Tensor&>(array);
      return {tensor, {}, tensor.read_only};
    }
    if (!resolve_.is_none()) return view_torch(array, will_write, gradients);
    const Device device = producer_device(array);
    if (device.is_cuda() && orders_memory()) return import_array(array, nb::int_(-1));
    return import_array(array, stream_argument(device, stream(device)));
  };
  Imported imported = import();
  expect(!imported.read_only || !will_write, "is read-only");
  expect(!imported.copied || !will_write, "is exported only as a copy, so it can't be written");
  return imported;
}

bool Framework::peek(nb::handle array, DLTensor& tensor) const {
  if (!exchange_) return false;
  if (exchange_->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  return tensor.data && tensor.strides && tensor.dtype.code != kDLComplex &&
         bytes_past_storage(array, tensor) == 0 && !is_negated(array);
}

Stream Framework::stream(Device device) const {
  if (!device.is_cuda() || !orders_memory()) return own_stream(device);
  if (!exchange_) return reinterpret_cast<Stream>(nb::cast<intptr_t>(current_stream_(device.index)));
  void* stream = nullptr;
  if (exchange_->current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
  return static_cast<Stream>(stream);
}

nb::handle Framework::dtype(DType dtype) const {
  nb::object& known = dtypes_[static_cast<int>(dtype)];
  if (!known) known = dtype_(name_of(dtype));
  return known;
}

Framework::Order Framework::order(const Layout& layout) const {
  return {layout.device,
          nb::make_tuple(to_tuple(layout.shape), to_tuple(layout.strides), dtype(layout.dtype))};
}

nb::object Framework::create(const Order& order) const {
  const auto call = [&](nb::handle empty) {
    return checked(PyObject_Call(empty.ptr(), order.arguments.ptr(), nullptr));
  };
  if (!order.device.is_cuda()) return call(empty_on_cpu_);
  if (current_device_.is_none()) {
    const OutsideCapture outside(order.device);
    return call(empty_on_gpu_);
  }
  if (gpu_count() == 1 || nb::cast<int>(call_quickly(current_device_)) == order.device.index)
    return call(empty_on_gpu_);
  return empty_on_other_gpu_(order.device.index, *order.arguments);
}

nb::object Framework::make(const Order& order, void*& address) const {
  nb::object array = create(order);
  address = address_of(array);
  return array;
}

nb::object Framework::allocate(const Layout& layout, TensorView& view, nb::handle empty) const {
  const bool cuda = layout.device.is_cuda();
  if (!empty && (cuda ? empty_on_gpu_ : empty_on_cpu_).is_none()) {
    const Tensor tensor = Tensor::empty(layout);
    view = tensor;
    return nb::cast(tensor);
  }
  if (exchange_ && !empty) {
    void* address = nullptr;
    nb::object array = make(order(layout), address);
    view = {layout, address};
    return array;
  }
  nb::object array =
      empty ? empty(to_tuple(layout.shape), to_tuple(layout.strides), name_of(layout.dtype), cuda)
            : create(order(layout));
  view = this->view(array, true).view;
  expect<Error>(view.device == layout.device && view.alignment == kMaxAlignment, "an allocator returned ",
                static_cast<const Layout&>(view), " on ", view.device, " for ", layout, " on ",
                layout.device);
  return array;
}

void Framework::mark_written(nb::handle array) const {
  if (!mark_written_.is_none()) mark_written_(array);
}

std::vector<Stream> current_streams(Device device) {
  std::vector<Stream> streams;
  if (!device.is_cuda()) return streams;
  static const nb::handle ask =
      nb::object(nb::module_::import_("opsmith._runtime.frameworks").attr("current_streams")).release();
  for (const nb::handle stream : ask(device.index))
    streams.push_back(reinterpret_cast<Stream>(nb::cast<intptr_t>(stream)));
  return streams;
}

Stream capturing_stream(Device device) {
  for (const Stream stream : current_streams(device)) {
    if (Context{.device = device, .stream = stream}.capturing()) return stream;
  }
  return nullptr;
}

}  // namespace opsmith::python
