#include "sass/source_owner.h"

#include <algorithm>
#include <span>
#include <string>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

// These are specific on purpose: a user's own folder may well be called nvidia, cutlass or targets.
constexpr std::string_view kIntrinsicFolders[] = {"/include/cute/arch/", "/include/cutlass/arch/",
                                                  "/cuda/std/", "/libcudacxx/", "/include/c++/"};
constexpr std::string_view kLibraryFolders[] = {
    "/include/cute/",       "/include/cutlass/", "/include/cub/",      "/include/thrust/",
    "/cccl/cub/",           "/cccl/thrust/",     "/cub/cub/",          "/thrust/thrust/",
    "/torch/include/",      "/include/ATen/",    "/include/c10/",      "/aten/src/ATen/",
    "/c10/util/",           "/c10/cuda/",        "/torch/headeronly/", "/torch/_inductor/",
    "/nvidia_cutlass_dsl/", "/triton/language/", "-packages/triton/",  "/include/opsmith/"};
// The toolkit may be installed anywhere, so its common headers are known by name too.
constexpr std::string_view kToolkitPaths[] = {"/local/cuda",
                                              "/opt/cuda",
                                              "-linux/include/",
                                              "-packages/nvidia/",
                                              "/usr/include/",
                                              "/bin/../include/",
                                              "/include/crt/",
                                              "/include/cccl/",
                                              "/include/cooperative_groups",
                                              "/include/curand_",
                                              "/include/cuda_pipeline",
                                              "/cuda_fp16.h",
                                              "/cuda_bf16.h",
                                              "/cuda_fp8.h",
                                              "/cuda_fp4.h",
                                              "_intrinsics.hpp",
                                              "_atomic_functions.hpp"};

}  // namespace

SourceOwner owner_of_source(std::string_view path) {
  if (path.ends_with(".cu")) return SourceOwner::kUser;
  const std::string rooted = concat("/", path);  // the path may be relative
  const auto is_in = [&](std::span<const std::string_view> folders) {
    return std::ranges::any_of(folders, [&](std::string_view folder) { return contains(rooted, folder); });
  };
  if (is_in(kIntrinsicFolders)) return SourceOwner::kIntrinsics;
  if (is_in(kLibraryFolders)) return SourceOwner::kLibrary;
  return is_in(kToolkitPaths) ? SourceOwner::kIntrinsics : SourceOwner::kUser;
}

}  // namespace opsmith::sass
