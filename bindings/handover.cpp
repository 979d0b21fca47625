#include "handover.h"

#include <dlfcn.h>

#include "opsmith/dispatcher.h"
#include "opsmith/tensor.h"

namespace opsmith::python {
namespace {

struct Torch {
  nb::object hook;
  nb::object tensor_type, parameter_type;
  nb::object grad_enabled, autocast_enabled, mode_count;
  nb::object jit_tracing, function_mode_count, key_included, pre_dispatch;
  nb::object forward_ad;  ///< that module's dictionary
  nb::object requires_grad, dual_level;
};

const Torch* torch = nullptr;  // guarded by the GIL

void watch_torch(const nb::callable& hook) {
  const nb::object module = nb::module_::import_("torch");
  const nb::object engine = module.attr("_C");
  torch = new Torch{hook,
                    module.attr("Tensor"),
                    module.attr("nn").attr("Parameter"),
                    engine.attr("is_grad_enabled"),
                    engine.attr("_is_any_autocast_enabled"),
                    engine.attr("_len_torch_dispatch_stack"),
                    engine.attr("_is_tracing"),
                    engine.attr("_len_torch_function_stack"),
                    engine.attr("_dispatch_tls_is_dispatch_key_included"),
                    engine.attr("DispatchKey").attr("PreDispatch"),
                    module.attr("autograd").attr("forward_ad").attr("__dict__"),
                    module.attr("Tensor").attr("requires_grad"),
                    nb::steal(PyUnicode_InternFromString("_current_level"))};
}

struct Seen {
  bool tensor = false;
  bool subclass = false;
  bool gradient = false;

  void add(nb::handle value) {
    if (value.is_none()) return;
    if (const nb::handle type = value.type(); type.is(torch->tensor_type) || type.is(torch->parameter_type)) {
      tensor = true;
      gradient = gradient || is_true(read_quickly(torch->requires_grad, value));
    } else if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr()))) {
      subclass = true;
    }
  }
};

bool in_forward_ad() {
  PyObject* level = PyDict_GetItemWithError(torch->forward_ad.ptr(), torch->dual_level.ptr());
  return level && PyLong_AsLong(level) >= 0;
}

/// Whether a dispatch mode or a tracer must see each operator, or it would take the result for a constant.
bool is_traced() {
  if (PyLong_AsLong(call_quickly(torch->mode_count).ptr()) > 0 || is_true(call_quickly(torch->jit_tracing)))
    return true;
  // Tracing before dispatch also pushes a function mode, which is quicker to ask about.
  return PyLong_AsLong(call_quickly(torch->function_mode_count).ptr()) > 0 &&
         is_true(torch->key_included(torch->pre_dispatch));
}

/// Autocast, modes and tracers all change the thread's dispatch keys, which PyTorch keeps as two words of
/// differences from the default. Reading those spares four calls. False if they can't be found.
bool has_default_dispatch_keys() {
  static void* const c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  thread_local const auto* const words =
      static_cast<const uint64_t*>(c10 ? dlsym(c10, "_ZN3c104impl26raw_local_dispatch_key_setE") : nullptr);
  return words && (words[0] | words[1]) == 0;
}

bool is_intercepted() {
  return !has_default_dispatch_keys() && (is_true(call_quickly(torch->autocast_enabled)) || is_traced());
}

/// A tensor with no memory: enough to describe, survey or decide a call, but never to run one.
Tensor placeholder(nb::handle shape, nb::handle strides, int64_t offset, nb::handle dtype,
                   nb::handle device) {
  return {Value(to_layout(shape, strides, offset, dtype, device)).tensor, nullptr};
}

}  // namespace

NeedsTorch needs_torch(const nb::args& args, nb::handle kwargs) {
  if (!torch) return NeedsTorch::unknown;
  Seen seen;
  for (const nb::handle value : args) seen.add(value);
  if (kwargs) {
    for (const auto& [name, value] : nb::borrow<nb::dict>(kwargs)) seen.add(value);
  }
  if (seen.subclass) return NeedsTorch::maybe;
  const bool watched =
      (seen.gradient && is_true(call_quickly(torch->grad_enabled))) || is_intercepted() || in_forward_ad();
  if (watched) return NeedsTorch::maybe;  // even with no tensor in sight, since a sparse matrix may hold one
  return seen.tensor ? NeedsTorch::no : NeedsTorch::unknown;
}

nb::object hand_over(nb::handle op, const nb::args& args, nb::handle kwargs) {
  if (!torch) return {};
  nb::object result = torch->hook(op, nb::handle(args), kwargs ? kwargs : nb::handle(Py_None));
  return result.ptr() == Py_NotImplemented ? nb::object() : result;
}

void bind_handover(nb::module_& module) {
  module.def("watch_torch", watch_torch);
  module.def("is_traced", [] { return torch && is_traced(); });
  module.def("placeholder", placeholder);
  module.def("current_modes", [] { return nb::make_tuple(modes().tuning, modes().deterministic); });
}

}  // namespace opsmith::python
