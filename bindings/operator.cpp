// Operators and kernels as Python sees them. Nothing here knows of any particular one.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/fresh_patterns.h"
#include "core/words.h"
#include "invocation.h"
#include "opsmith/random.h"
#include "opsmith/registry.h"
#include "opsmith/speeds.h"

namespace opsmith::python {
namespace {

constexpr auto kBorrowed = nb::rv_policy::reference;  // registered objects live as long as the process

nb::dict describe(const Operator& op, int index) {
  const Parameter& parameter = op.parameter(index);
  constexpr const char* kKinds[] = {"input", "output", "prepared", "integer", "integers", "flag",
                                    "real",  "scalar", "choice",   "dtype",   "precision"};
  nb::dict fields;
  fields["name"] = parameter.name;
  fields["kind"] = owner_of_part(op, index) >= 0 ? "part" : kKinds[static_cast<int>(parameter.kind)];
  fields["required"] = parameter.required;
  fields["in_place"] = parameter.may_be_output;
  fields["role"] = name_of(parameter.role);
  fields["mutated"] = parameter.is_mutated;
  fields["saved"] = parameter.is_saved;
  fields["has_gradient"] = parameter.has_gradient;
  fields["batched"] = parameter.is_batched;
  fields["follows_autocast"] = parameter.follows_autocast;
  fields["packed_bits"] = parameter.packed_bits;
  fields["torch_setting"] = parameter.torch_setting;
  fields["words"] = split(parameter.words);
  return fields;
}

nb::object known(double seconds) { return seconds < Offers::kNoEstimate ? nb::cast(seconds) : nb::none(); }

nb::dict describe(const Decision& decision) {
  const Kernel* kernel = decision.candidate.kernel;
  nb::list children;
  for (const auto& child : decision.children) children.append(describe(*child));
  nb::dict fields;
  fields["problem"] = to_str(Text(decision.problem));
  fields["kernel"] = kernel ? nb::object(nb::str(kernel->info.name)) : nb::none();
  fields["config"] = to_str(decision.candidate.config.text());
  fields["why"] = decision.why;
  fields["seconds"] = known(std::max(decision.candidate.estimated_seconds, decision.candidate.least_seconds));
  fields["workspace_bytes"] = decision.workspace_bytes;
  fields["deterministic"] = decision.deterministic;
  fields["tensor_cores"] = decision.tensor_cores;
  fields["notes"] = decision.notes;
  fields["children"] = children;
  return fields;
}

nb::dict describe(const Problem& problem) {
  nb::list outputs;
  nb::dict ranges;
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    const Parameter& parameter = problem.op().parameter(i);
    const Layout& layout = problem.at(i).tensor;
    if (problem.at(i).kind != Value::Kind::tensor) continue;
    if (parameter.range.kind != IndexRange::Kind::none)
      ranges[parameter.name] = nb::make_tuple(parameter.range.kind, problem.index_limit(i));
    if (parameter.kind == Parameter::Kind::output) {
      outputs.append(nb::make_tuple(parameter.name, to_tuple(layout.shape), to_tuple(layout.strides),
                                    name_of(layout.dtype)));
    }
  }
  nb::dict fields;
  fields["problem"] = to_str(Text(problem));
  fields["outputs"] = outputs;
  fields["index_ranges"] = ranges;
  fields["flops"] = problem.flops();
  fields["bytes"] = problem.bytes();
  return fields;
}

nb::dict candidates(const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
  const Invocation invocation(op, args, kwargs);
  const Problem problem = invocation.problem();
  const Candidates answers =
      Dispatcher::candidates(invocation.context(), problem, invocation.selector(), true);
  const ScopedSpeeds planned_for(problem.device());
  nb::list accepted;
  nb::dict costs;
  for (const Candidate& candidate : answers.accepted) {
    accepted.append(nb::make_tuple(candidate.selector(), known(candidate.estimated_seconds)));
    if (!*candidate.cost.model) continue;
    nb::list terms;
    for (const double seconds : candidate.cost.terms().seconds) terms.append(seconds);
    costs[candidate.selector().c_str()] = nb::make_tuple(candidate.cost.model, terms);
  }
  nb::dict declines;
  for (const auto& [kernel, reason] : answers.declines) declines[kernel->info.name] = reason;
  nb::dict fields = describe(problem);
  fields["candidates"] = accepted;
  fields["costs"] = costs;
  fields["declines"] = declines;
  return fields;
}

void draw_indices(nb::handle array, IndexRange::Kind kind, int64_t limit, uint64_t seed) {
  Operands operands("fill_indices");
  const TensorView tensor = operands.add(array, "tensor", true);
  fill_indices(tensor, kind, limit, seed, operands.context().stream);
  operands.finish();
}

/// A tensor with no memory: enough to describe or decide a call, but never to run one.
Tensor placeholder(nb::handle shape, nb::handle strides, int64_t offset, nb::handle dtype,
                   nb::handle device) {
  return {Value(to_layout(shape, strides, offset, dtype, device)).tensor, nullptr};
}

/// What Opsmith generates has a source in angle brackets. Python takes it for built in, but doesn't list it.
std::string source_of(const auto& registered) {
  const std::string source = Registry::global().origin(registered).source;
  return source.starts_with('<') ? "" : source;
}

std::vector<const Operator*> listed_operators() {
  std::vector<const Operator*> all = Registry::global().operators();
  std::erase_if(all,
                [](const Operator* op) { return Registry::global().origin(*op).source.starts_with('<'); });
  return all;
}

template <class Registered>
void bind_origin(nb::class_<Registered>& type) {
  type.def_prop_ro("source", [](const Registered& self) { return source_of(self); })
      .def_prop_ro("binary", [](const Registered& self) { return Registry::global().origin(self).binary; });
}

void bind_kernel(nb::module_& module) {
  nb::class_<Kernel> kernel(module, "Kernel");
  kernel.def_prop_ro("name", [](const Kernel& self) { return self.info.name; })
      .def_prop_ro("device",
                   [](const Kernel& self) { return self.info.device == DeviceKind::cuda ? "cuda" : "cpu"; })
      .def_prop_ro("baseline", [](const Kernel& self) { return self.info.baseline; })
      .def_prop_ro("saves", [](const Kernel& self) { return self.info.saves; })
      .def_prop_ro("file", [](const Kernel& self) { return self.file; });
  bind_origin(kernel);
}

}  // namespace

void bind_operator(nb::module_& module) {
  bind_kernel(module);
  nb::enum_<Autocast>(module, "Autocast")
      .value("lower", Autocast::lower)
      .value("float32", Autocast::float32)
      .value("none", Autocast::none);
  nb::enum_<IndexRange::Kind>(module, "IndexKind")
      .value("indices", IndexRange::Kind::indices)
      .value("unique_indices", IndexRange::Kind::unique_indices)
      .value("offsets", IndexRange::Kind::offsets)
      .value("lengths", IndexRange::Kind::lengths);
  const nb::class_<SharedPrepared> prepared(module, "Prepared");

  nb::class_<Operator> type(module, "Operator");
  bind_origin(type);
  type.def_prop_ro("name", &Operator::name)
      .def_prop_ro("parameters",
                   [](const Operator& op) {
                     nb::list parameters;
                     for (int i = 0; i < op.parameter_count(); ++i) parameters.append(describe(op, i));
                     return parameters;
                   })
      .def(
          "kernels", [](const Operator& op) { return Registry::global().kernels(op); }, kBorrowed)
      .def_prop_ro("file", &Operator::file)
      .def_prop_ro("autocast", [](const Operator& op) { return op.info().autocast; })
      .def("describe",
           [](const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
             return describe(Invocation(op, args, kwargs).problem());
           })
      .def("decide",
           [](const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
             const Invocation invocation(op, args, kwargs);
             promote_patterns(invocation.call());
             return describe(*invocation.decide());
           })
      .def("candidates", candidates);

  module.def("operators", listed_operators, kBorrowed);
  module.def(
      "find_operator", [](std::string_view name) { return &Registry::global().find(name); }, "name"_a,
      kBorrowed);
  module.def("placeholder", placeholder);
  module.def("fill_indices", draw_indices);
  module.def("cached_plans", [] { return Dispatcher::global().cached_plans(); });
}

}  // namespace opsmith::python
