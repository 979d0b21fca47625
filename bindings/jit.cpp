// Binds the build cache and the loader for `opsmith.load`.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "jit/build_cache.h"
#include "jit/load.h"

namespace opsmith::python {

void bind_jit(nb::module_& module) {
  using jit::BuildCache;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<BuildCache>(module, "BuildCache")
      .def(nb::init<const jit::Path&, const std::string&, const std::string&>())
      .def("find", &BuildCache::find, Unlocked())
      .def("try_lock", &BuildCache::try_lock)
      .def("unlock", &BuildCache::unlock)
      .def("publish", &BuildCache::publish, Unlocked());
  module.def(
      "load_library",
      [](const jit::Path& binary, const std::string& source) { return jit::load_library(binary, source); },
      nb::rv_policy::reference);
}

}  // namespace opsmith::python
