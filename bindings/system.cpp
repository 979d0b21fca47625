// Describes the machine for `opsmith doctor` and for benchmark records.
#include <cuda_runtime_api.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "cuda/device.h"
#include "opsmith/vendor/loader.h"

namespace opsmith::python {
namespace {

nb::list gpus() {
  nb::list all;
  for (int i = 0; i < gpu_count(); ++i) {
    const Gpu& found = gpu(Device::cuda(i));
    nb::dict fields;
    fields["name"] = to_str(found.name);
    fields["capability"] = found.capability;
    fields["multiprocessors"] = found.multiprocessors;
    fields["l2_bytes"] = found.l2_bytes;
    fields["memory_bytes"] = found.memory_bytes;
    fields["hopper"] = found.hopper;
    all.append(fields);
  }
  return all;
}

nb::tuple cuda_versions() {
  int driver = 0;
  int runtime = 0;
  OPSMITH_CUDA(cudaDriverGetVersion(&driver));
  OPSMITH_CUDA(cudaRuntimeGetVersion(&runtime));
  return nb::make_tuple(driver, runtime);
}

}  // namespace

void bind_system(nb::module_& module) {
  nb::enum_<vendor::Name>(module, "Vendor")
      .value("cublas", vendor::Name::cublas)
      .value("cublaslt", vendor::Name::cublaslt)
      .value("cudnn", vendor::Name::cudnn)
      .value("cusparse", vendor::Name::cusparse)
      .value("nvrtc", vendor::Name::nvrtc);
  module.def("vendor_version", [](vendor::Name library) { return to_str(vendor::version_of(library)); });
  module.def("vendor_path", [](vendor::Name library) { return to_str(vendor::path_of(library)); });
  module.def("add_library_directory",
             [](const nb::bytes& directory) { vendor::add_search_directory(directory.c_str()); });
  module.def("gpus", gpus);
  module.def("why_no_gpu", why_no_gpu);
  module.def("cuda_versions", cuda_versions);
}

}  // namespace opsmith::python
