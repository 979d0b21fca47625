#include "torch_dispatch.h"

#include <dlfcn.h>

#include "torch_tensor.h"

namespace opsmith::python {
namespace {

struct Torch {
  nb::object hook;
  nb::object tensor_type, parameter_type;
  nb::object grad_enabled, autocast_enabled, mode_count;
  nb::object jit_tracing, function_mode_count, key_included, pre_dispatch;
  nb::object forward_ad;  ///< that module's dictionary
  nb::object dual_level;
  bool reads_dispatch_keys;  ///< whether `dispatch_key_words` passed its self-test
};

const Torch* torch = nullptr;  // guarded by the GIL

/// `compat` is the module that holds PyTorch's private names.
void attach_torch(const nb::callable& hook, nb::handle compat, bool reads_dispatch_keys) {
  const nb::object module = nb::module_::import_("torch");
  torch = new Torch{hook,
                    module.attr("Tensor"),
                    module.attr("nn").attr("Parameter"),
                    module.attr("is_grad_enabled"),
                    compat.attr("is_any_autocast_enabled"),
                    compat.attr("dispatch_mode_count"),
                    compat.attr("is_jit_tracing"),
                    compat.attr("function_mode_count"),
                    compat.attr("is_dispatch_key_included"),
                    compat.attr("DispatchKey").attr("PreDispatch"),
                    module.attr("autograd").attr("forward_ad").attr("__dict__"),
                    compat.attr("FORWARD_AD_LEVEL"),
                    reads_dispatch_keys};
}

struct Seen {
  bool tensor = false;
  bool subclass = false;
  bool gradient = false;

  void add(nb::handle value) {
    if (!value) return;
    if (const nb::handle type = value.type(); type.is(torch->tensor_type) || type.is(torch->parameter_type)) {
      tensor = true;
      gradient = gradient || requires_grad(value);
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
/// differences from the default. Reading those spares four calls. Null if they can't be found.
const uint64_t* dispatch_key_words() {
  static void* const c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  thread_local const auto* const words =
      static_cast<const uint64_t*>(c10 ? dlsym(c10, "_ZN3c104impl26raw_local_dispatch_key_setE") : nullptr);
  return words;
}

bool is_intercepted() {
  if (torch->reads_dispatch_keys) {
    const uint64_t* words = dispatch_key_words();
    if ((words[0] | words[1]) == 0) return false;
  }
  return is_true(call_quickly(torch->autocast_enabled)) || is_traced();
}

}  // namespace

NeedsTorch needs_torch(const BoundArguments& arguments) {
  if (!torch) return NeedsTorch::unknown;
  Seen seen;
  for (int i = 0; i < arguments.op().parameter_count(); ++i) seen.add(arguments[i]);
  if (seen.subclass) return NeedsTorch::maybe;
  const bool watched =
      (seen.gradient && is_true(call_quickly(torch->grad_enabled))) || is_intercepted() || in_forward_ad();
  if (watched) return NeedsTorch::maybe;  // even with no tensor in sight, since a sparse matrix may hold one
  return seen.tensor ? NeedsTorch::no : NeedsTorch::unknown;
}

bool is_tensor_subclass(nb::handle value) {
  Seen seen;
  if (torch) seen.add(value);
  return seen.subclass;
}

nb::object dispatch_in_torch(const BoundArguments& arguments) {
  if (!torch) return {};
  nb::object result = torch->hook(nb::cast(&arguments.op(), nb::rv_policy::reference), arguments.by_name());
  return result.ptr() == Py_NotImplemented ? nb::object() : result;
}

void bind_torch_dispatch(nb::module_& module) {
  module.def("attach_torch", attach_torch);
  module.def("is_traced", [] { return torch && is_traced(); });
  module.def("dispatch_key_words", [] {
    const uint64_t* words = dispatch_key_words();
    return words ? nb::make_tuple(words[0], words[1]) : nb::make_tuple();
  });
}

}  // namespace opsmith::python
