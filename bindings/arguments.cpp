#include "arguments.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "operands.h"

namespace opsmith::python {

using Kind = Parameter::Kind;

int owner_of_part(const Operator& op, int index) {
  const std::string_view name = op.parameter(index).name;
  for (int i = 0; i < index && op.parameter(index).kind == Kind::input; ++i) {
    if (op.parameter(i).kind != Kind::prepared) continue;
    const std::string_view owner = op.parameter(i).name;
    if (name.starts_with(owner) && name.substr(owner.size()).starts_with('_')) return i;
  }
  return -1;
}

Signature::Signature(const Operator& op) : op(op) {
  for (int i = 0; i < op.parameter_count(); ++i) {
    if (op.parameter(i).kind != Kind::output && owner_of_part(op, i) < 0) positional.push_back(i);
    if (op.parameter(i).kind == Kind::prepared) prepared.push_back(i);
    names.push_back(interned(op.parameter(i).name));
  }
  names.push_back(interned("kernel"));
}

const Signature& Signature::of(const Operator& op) {
  static auto& known = *new std::unordered_map<const Operator*, const Signature*>;  // guarded by the GIL
  const Signature*& signature = known[&op];
  if (!signature) signature = new Signature(op);
  return *signature;
}

BoundArguments::BoundArguments(const Signature& signature, nb::handle args, nb::handle kwargs)
    : signature_(signature) {
  const Py_ssize_t count = PyTuple_GET_SIZE(args.ptr());
  expect<WrongType>(count <= std::ssize(signature.positional), op().name(), " takes at most ",
                    signature.positional.size(), " positional arguments, but got ", count);
  for (Py_ssize_t i = 0; i < count; ++i) values_[signature.positional[i]] = PyTuple_GET_ITEM(args.ptr(), i);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs.ptr(), &position, &key, &value);) {
    const auto& names = signature.names;
    auto name = std::ranges::find(names, key, &nb::handle::ptr);
    if (name == names.end())
      name = std::ranges::find_if(names, [&](nb::handle x) { return x.equal(nb::handle(key)); });
    if (name == names.end()) throw WrongType(op().name(), " has no parameter named ", nb::repr(key).c_str());
    nb::handle& slot = values_[name - names.begin()];
    if (slot) throw WrongType(op().name(), " got two values for ", nb::str(key).c_str());
    slot = value;
  }
  for (nb::handle& given : values_) {
    if (given.is_none()) given = {};
  }
}

nb::dict BoundArguments::by_name() const {
  nb::dict named;
  for (size_t i = 0; i < signature_.names.size(); ++i) {
    if (values_[i]) named[signature_.names[i]] = values_[i];
  }
  return named;
}

void BoundArguments::unpack() {
  static const nb::handle prepared = interned("_prepared");
  for (const int i : signature_.prepared) {
    const nb::handle whole = values_[i];
    if (!whole || nb::isinstance<SharedPrepared>(whole)) continue;
    const char* name = op().parameter(i).name;
    unpacked_.push_back(nb::borrow(whole));
    values_[i] = unpacked_.emplace_back(nb::getattr(whole, prepared, nb::none()));
    expect<WrongType>(!values_[i].is_none(), op().name(), ": ", name, " has type ", python_type(whole),
                      ", but must be a prepared argument, such as opsmith.sparse.matrix() makes");
    for (int part = i + 1; part < op().parameter_count(); ++part) {
      if (values_[part] || owner_of_part(op(), part) != i) continue;
      const nb::handle value =
          unpacked_.emplace_back(whole.attr(op().parameter(part).name + std::strlen(name) + 1));
      if (!value.is_none()) values_[part] = value;
    }
  }
}

nb::object as_result(const nb::object* results, int count) {
  if (count < 2) return count ? results[0] : nb::none();
  auto tuple = nb::steal(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, results[i].inc_ref().ptr());
  return tuple;
}

}  // namespace opsmith::python
