// The one way in which Python runs an operator.
#include "call_cache.h"
#include "invocation.h"
#include "torch_dispatch.h"

namespace opsmith::python {
namespace {

struct Function {
  const Signature* signature;
  bool direct;  ///< it never goes to PyTorch's dispatcher, since it is called from below that
  nb::object allocator;

  nb::object run(const BoundArguments& arguments, Gradients gradients) const {
    nb::object result =
        gradients == Gradients::ruled_out && !allocator ? run_cached(arguments) : nb::object();
    return result ? result : Invocation(arguments, gradients).run(allocator);
  }

  nb::object operator()(nb::handle args, nb::handle kwargs) const {
    const BoundArguments given(*signature, args, kwargs);
    BoundArguments arguments = given;
    if (direct) return arguments.unpack(), run(arguments, Gradients::ruled_out);
    const auto in_torch_if = [&](NeedsTorch needs) {
      return needs == NeedsTorch::maybe ? dispatch_in_torch(given) : nb::object();
    };
    NeedsTorch needs = needs_torch(given);
    if (nb::object result = in_torch_if(needs)) return result;
    try {
      arguments.unpack();
      if (needs != NeedsTorch::maybe && !arguments.unpacked().empty()) {
        needs = needs_torch(arguments);  // The values of a sparse matrix show only now.
        if (nb::object result = in_torch_if(needs)) return result;
      }
      return run(arguments, needs == NeedsTorch::no ? Gradients::ruled_out : Gradients::refuse);
    } catch (const WrongType&) {
      // A meta tensor, or one inside vmap, looks plain until its memory is asked for.
      if (nb::object result = dispatch_in_torch(given)) return result;
      throw;
    } catch (const InvalidArgument&) {
      // PyTorch can copy a misaligned tensor.
      if (nb::object result = dispatch_in_torch(given)) return result;
      throw;
    }
  }
};

/// As the type's own slot, this skips nanobind's handling of `*args` and `**kwargs`, which copies them.
PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  try {
    return nb::cast<const Function&>(nb::handle(self))(args, kwargs).release().ptr();
  } catch (...) {
    // A bound function turns the exception into Python's.
    const auto rethrow =
        nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

}  // namespace

void bind_function(nb::module_& module) {
  module.def("key_of_arguments", key_of_arguments);
  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call)}, {}};
  nb::class_<Function>(module, "Function", nb::type_slots(slots))
      .def(
          "__init__",
          [](Function* self, const Operator& op, bool direct, nb::handle allocator) {
            new (self) Function{&Signature::of(op), direct,
                                allocator.is_none() ? nb::object() : nb::borrow(allocator)};
          },
          "operator"_a, nb::kw_only(), "direct"_a = false, "allocator"_a = nb::none(),
          "Calls an operator. `allocator(shape, strides, dtype name, on a GPU)` makes outputs and workspace.")
      .def_prop_ro(
          "_operator", [](const Function& self) { return &self.signature->op; }, nb::rv_policy::reference);
}

}  // namespace opsmith::python
