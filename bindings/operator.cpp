// Operators and kernels as Python sees them. Nothing here knows of any particular one.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/words.h"
#include "handover.h"
#include "invocation.h"
#include "opsmith/registry.h"
#include "repeats.h"

namespace opsmith::python {
namespace {

using namespace nb::literals;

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
  fields["seconds"] = known(decision.candidate.estimated_seconds);
  fields["workspace_bytes"] = decision.workspace_bytes;
  fields["deterministic"] = decision.deterministic;
  fields["tensor_cores"] = decision.tensor_cores;
  fields["notes"] = decision.notes;
  fields["children"] = children;
  return fields;
}

nb::list describe_outputs(const Problem& problem) {
  nb::list outputs;
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    if (problem.op().parameter(i).kind != Parameter::Kind::output) continue;
    const Layout& layout = problem.at(i).tensor;
    outputs.append(nb::make_tuple(problem.op().parameter(i).name, to_tuple(layout.shape),
                                  to_tuple(layout.strides), name_of(layout.dtype)));
  }
  return outputs;
}

nb::dict survey(const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
  const Invocation invocation(op, args, kwargs);
  Problem problem(invocation.call(), invocation.wanted_modes().deterministic);
  problem.complete();
  const Survey answers = Dispatcher::survey(invocation.context(), problem, invocation.selector(), true);
  nb::list candidates;
  for (const Candidate& candidate : answers.candidates)
    candidates.append(nb::make_tuple(candidate.selector(), known(candidate.estimated_seconds)));
  nb::dict declines;
  for (const auto& [kernel, reason] : answers.declines) declines[kernel->info.name] = reason;
  nb::dict fields;
  fields["problem"] = to_str(Text(problem));
  fields["outputs"] = describe_outputs(problem);
  fields["flops"] = problem.flops();
  fields["bytes"] = problem.bytes();
  fields["candidates"] = candidates;
  fields["declines"] = declines;
  return fields;
}

nb::object run_in_order(const Operator& op, const nb::args& args, Gradients gradients) {
  nb::object result = gradients == Gradients::ruled_out ? run_repeatably(op, args) : nb::object();
  return result ? result : Invocation(op, args, gradients).run();
}

template <class Registered>
void bind_origin(nb::class_<Registered>& type) {
  type.def_prop_ro("source", [](const Registered& self) { return Registry::global().origin(self).source; })
      .def_prop_ro("binary", [](const Registered& self) { return Registry::global().origin(self).binary; });
}

void bind_kernel(nb::module_& module) {
  nb::class_<Kernel> kernel(module, "Kernel");
  kernel.def_prop_ro("name", [](const Kernel& self) { return self.info.name; })
      .def_prop_ro("device",
                   [](const Kernel& self) { return self.info.device == DeviceKind::cuda ? "cuda" : "cpu"; })
      .def_prop_ro("baseline", [](const Kernel& self) { return self.info.baseline; })
      .def_prop_ro("file", [](const Kernel& self) { return self.file; });
  bind_origin(kernel);
}

}  // namespace

void bind_operator(nb::module_& module) {
  bind_kernel(module);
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
      .def("__call__",
           [](const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
             return run_or_hand_over(op, args, kwargs, [&](Gradients gradients) {
               return Invocation(op, args, kwargs, gradients).run();
             });
           })
      .def("call_in_order",
           [](const Operator& op, const nb::args& args) {
             return run_or_hand_over(op, args, {},
                                     [&](Gradients gradients) { return run_in_order(op, args, gradients); });
           })
      .def("call_if_plain",
           [](const Operator& op, const nb::args& args) {
             nb::object result =
                 needs_torch(args, {}) == NeedsTorch::no ? run_repeatably(op, args) : nb::object();
             return result ? result : nb::none();
           })
      .def("call_directly",
           [](const Operator& op, const nb::args& args) { return Invocation(op, args).run(); })
      .def("call_with_allocator",
           [](const Operator& op, const nb::callable& empty, const nb::args& args, const nb::kwargs& kwargs) {
             return Invocation(op, args, kwargs).run(empty);
           })
      .def("decide",
           [](const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
             return describe(*Invocation(op, args, kwargs).decide());
           })
      .def("survey", survey);

  module.def("operators", [] { return Registry::global().operators(); }, kBorrowed);
  module.def(
      "find_operator", [](std::string_view name) { return &Registry::global().find(name); }, "name"_a,
      kBorrowed);
  module.def("cached_plans", [] { return Dispatcher::global().cached_plans(); });
}

}  // namespace opsmith::python
