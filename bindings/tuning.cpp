// The thread's modes, races and the tuning store.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "core/messages.h"
#include "invocation.h"
#include "tune/race.h"
#include "tune/store.h"

namespace opsmith::python {
namespace {

unsigned long main_thread = 0;

void warn_in_python(const char* message) {
  const nb::gil_scoped_acquire locked;
  // A path in the message needn't be UTF-8.
  const auto text = nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "backslashreplace"));
  nb::module_::import_("warnings").attr("warn")(text, nb::handle(PyExc_RuntimeWarning));
}

void check_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;  // no other handles them, so none need take the GIL
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

bool exchange_mode(std::string_view name, bool value) {
  if (name == "untuned") return std::exchange(modes().untuned, value);
  return std::exchange(name == "tuning" ? modes().tuning : modes().deterministic, value);
}

nb::list describe(const std::vector<Trial>& trials) {
  nb::list described;
  for (const Trial& trial : trials) {
    nb::dict fields;
    fields["candidate"] = trial.candidate.selector();
    fields["outcome"] = tune::name_of(trial.outcome);
    fields["seconds"] = trial.seconds > 0 ? nb::cast(trial.seconds) : nb::none();
    fields["reason"] = trial.reason;
    described.append(fields);
  }
  return described;
}

nb::list race_call(const Operator& op, const nb::args& args, const nb::kwargs& kwargs) {
  const Invocation invocation(op, args, kwargs);
  const ScopedModes scope(invocation.wanted_modes());
  std::vector<Trial> trials;
  {
    const nb::gil_scoped_release unlocked;
    trials = race(invocation.context(), invocation.call(), invocation.selector());
  }
  return describe(trials);
}

}  // namespace

void bind_tuning(nb::module_& module) {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  set_host({.warn = warn_in_python, .check_interrupt = check_signals});
  module.def("exchange_mode", exchange_mode);
  module.def("forget_plans", [] { Dispatcher::global().invalidate(); });
  module.def("race", race_call);
  module.def("export_store", [] {
    const std::string lines = tune::export_store();
    return nb::bytes(lines.data(), lines.size());
  });
  module.def("merge_into_store", [](const nb::bytes& lines, const nb::bytes& source) {
    const tune::Merged merged = tune::merge_into_store({lines.c_str(), lines.size()}, source.c_str());
    Dispatcher::global().invalidate();
    return nb::make_tuple(merged.added, merged.kept, merged.unusable);
  });
}

}  // namespace opsmith::python
