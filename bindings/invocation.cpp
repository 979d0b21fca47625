#include "invocation.h"

#include <cstring>

#include "cuda/graph.h"

namespace opsmith::python {
namespace {

using Kind = Parameter::Kind;

bool given(nb::handle object) { return object && !object.is_none(); }

const char* utf8(nb::handle string) {
  const char* text = PyUnicode_AsUTF8(string.ptr());
  if (!text) throw nb::python_error();
  return text;
}

/// An argument that is not a tensor.
Value to_value(const Operator& op, const Parameter& parameter, nb::handle object) {
  const auto refuse = [&](const char* wanted) {
    PyErr_Clear();
    return WrongType(op.name(), ": ", parameter.name, " is ", nb::repr(object).c_str(), ", but must be ",
                     wanted);
  };
  if (*parameter.words && nb::isinstance<nb::str>(object)) return utf8(object);
  int64_t integer = 0;
  switch (parameter.kind) {
    case Kind::prepared:
      if (!nb::isinstance<SharedPrepared>(object))
        throw refuse("a prepared argument, such as a sparse matrix");
      return *nb::cast<const SharedPrepared&>(object).prepared;
    case Kind::integer:
      if (!PyIndex_Check(object.ptr()) || !nb::try_cast(object, integer)) throw refuse("a 64-bit integer");
      return integer;
    case Kind::flag:
      if (!PyBool_Check(object.ptr())) throw refuse("True or False");
      return int{object.ptr() == Py_True};
    case Kind::integers:
      return to_dims(object, Text(op.name(), ": ", parameter.name).c_str());
    case Kind::dtype:
      return to_dtype(object, Text(op.name(), ": ", parameter.name).c_str());
    case Kind::real:
    case Kind::scalar: {
      if (PyLong_Check(object.ptr()) && nb::try_cast(object, integer)) return integer;
      const Py_complex number = PyComplex_AsCComplex(object.ptr());
      if (PyErr_Occurred()) throw refuse("a number");
      return Scalar{number.real, number.imag};
    }
    default:
      throw refuse(Text("one of the strings: ", parameter.words).c_str());
  }
}

}  // namespace

int owner_of_part(const Operator& op, int index) {
  const std::string_view name = op.parameter(index).name;
  for (int i = 0; i < index && op.parameter(index).kind == Kind::input; ++i) {
    if (op.parameter(i).kind != Kind::prepared) continue;
    const std::string_view owner = op.parameter(i).name;
    if (name.starts_with(owner) && name.substr(owner.size()).starts_with('_')) return i;
  }
  return -1;
}

Invocation::Invocation(const Operator& op, const nb::args& args, const nb::kwargs& kwargs,
                       Gradients gradients)
    : call_(op), operands_(op.name()) {
  const int count = op.parameter_count();
  size_t used = 0;
  for (int i = 0; i < count && used < args.size(); ++i) {
    if (op.parameter(i).kind != Kind::output && owner_of_part(op, i) < 0) arguments_[i] = args[used++];
  }
  expect<WrongType>(used == args.size(), op.name(), " takes at most ", used,
                    " positional arguments, but got ", args.size());
  for (const auto& [key, value] : kwargs) {
    const char* name = utf8(key);
    const int index = std::string_view(name) == "kernel" ? count : op.index_of(name);
    expect<WrongType>(index >= 0, op.name(), " has no parameter named '", name, "'");
    expect<WrongType>(!arguments_[index], op.name(), " got two values for ", name);
    arguments_[index] = value;
  }
  convert(gradients);
}

Invocation::Invocation(const Operator& op, const nb::args& args, Gradients gradients)
    : call_(op), operands_(op.name()) {
  expect<WrongType>(static_cast<int>(args.size()) == op.parameter_count() + 1, op.name(), " got ",
                    args.size(), " arguments, not ", op.parameter_count() + 1);
  for (size_t i = 0; i < args.size(); ++i) arguments_[i] = args[i];
  convert(gradients);
}

void Invocation::convert(Gradients gradients) {
  const Operator& op = call_.op();
  unpack_prepared();
  if (!unpacked_.empty()) gradients = Gradients::refuse;  // the caller never saw these
  // An output leads if there is one, since its owner is who will read the result.
  convert_tensors(Kind::output, gradients);
  convert_tensors(Kind::input, gradients);
  Device device;
  for (int i = 0; i < op.parameter_count(); ++i) {
    const Parameter& parameter = op.parameter(i);
    if (!given(arguments_[i]) || parameter.kind == Kind::input || parameter.kind == Kind::output) continue;
    call_.set(i, to_value(op, parameter, arguments_[i]));
    if (parameter.kind == Kind::prepared) device = call_.at(i).prepared->device();
  }
  operands_.lead_by_default(device);
  follow_framework_precision();
  if (const nb::handle kernel = arguments_[op.parameter_count()]; given(kernel)) {
    expect<WrongType>(nb::isinstance<nb::str>(kernel), op.name(), ": kernel has type ", python_type(kernel),
                      ", but must be a string");
    selector_ = utf8(kernel);
  }
}

void Invocation::unpack_prepared() {
  const Operator& op = call_.op();
  for (int i = 0; i < op.parameter_count(); ++i) {
    const nb::handle whole = arguments_[i];
    if (op.parameter(i).kind != Kind::prepared || !given(whole) || nb::isinstance<SharedPrepared>(whole))
      continue;
    const char* name = op.parameter(i).name;
    unpacked_.push_back(nb::borrow(whole));
    arguments_[i] = unpacked_.emplace_back(nb::getattr(whole, "_prepared", nb::none()));
    expect<WrongType>(given(arguments_[i]), op.name(), ": ", name, " has type ", python_type(whole),
                      ", but must be a prepared argument, such as opsmith.sparse.matrix() makes");
    for (int part = i + 1; part < op.parameter_count(); ++part) {
      if (given(arguments_[part]) || owner_of_part(op, part) != i) continue;
      arguments_[part] = unpacked_.emplace_back(whole.attr(op.parameter(part).name + std::strlen(name) + 1));
    }
  }
}

void Invocation::convert_tensors(Kind kind, Gradients gradients) {
  const Operator& op = call_.op();
  for (int i = 0; i < op.parameter_count(); ++i) {
    if (op.parameter(i).kind == kind && given(arguments_[i])) {
      call_.set(i, operands_.add(arguments_[i], op.parameter(i).name, kind == Kind::output, gradients));
    }
  }
}

void Invocation::follow_framework_precision() {
  const Operator& op = call_.op();
  bool has_float32 = false;
  bool seen_tensor = false;
  for (int i = 0; i < op.parameter_count() && context().device.is_cuda(); ++i) {
    const Parameter& parameter = op.parameter(i);
    // Only the operands count: a float32 addend or bias doesn't make a half product a float32 one.
    if (parameter.kind == Kind::input && parameter.required && call_.at(i).kind == Value::Kind::tensor) {
      has_float32 = (has_float32 || !seen_tensor) && call_.at(i).tensor.dtype == DType::float32;
      seen_tensor = true;
    }
    if (parameter.kind == Kind::precision && has_float32 && !given(arguments_[i]) &&
        operands_.framework().allows_tf32(parameter.torch_setting)) {
      call_.set(i, "tf32");
    }
  }
}

Modes Invocation::wanted_modes() const {
  Modes wanted = modes();
  wanted.deterministic = wanted.deterministic || operands_.framework().wants_determinism();
  return wanted;
}

std::shared_ptr<const Decision> Invocation::decide() const {
  const ScopedModes scope(wanted_modes());
  std::optional<nb::gil_scoped_release> unlocked;
  return Dispatcher::global().decide(context(), call_, selector_, [&] { unlocked.emplace(); });
}

nb::object Invocation::run(nb::handle empty) {
  const Operator& op = call_.op();
  const Framework& framework = operands_.framework();
  const std::shared_ptr<const Decision> decision = decide();

  TensorView view;
  nb::object made[kMaxParameters];
  for (int i = 0; i < op.parameter_count(); ++i) {
    if (op.parameter(i).kind != Kind::output || given(arguments_[i])) continue;
    made[i] = operands_.allocate(decision->problem.at(i).tensor, view, empty);
    call_.set(i, view);
  }
  Context running = context();
  if (decision->workspace_bytes > 0)
    running.workspace = operands_.allocate_workspace(decision->workspace_bytes, empty);
  {
    const nb::gil_scoped_release unlocked;
    decision->run_in_workspace(running, call_);
  }
  operands_.finish();
  if (!unpacked_.empty() && running.capturing()) {
    for (const nb::object& object : unpacked_) keep_for_graph(running, to_shared(object));
  }

  nb::object results[kMaxOutputs];
  int count = 0;
  for (int i = 0; i < op.parameter_count(); ++i) {
    if (op.parameter(i).kind == Kind::output)
      results[count++] = made[i] ? framework.result(made[i]) : nb::borrow(arguments_[i]);
  }
  if (count == 1) return results[0];
  nb::list several;
  for (int i = 0; i < count; ++i) several.append(results[i]);
  return nb::tuple(several);
}

}  // namespace opsmith::python
