// Which source line a finding gets, out of an instruction's inlining chain.
#include <gtest/gtest.h>

#include "opsmith/sass.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

// Writes a chain as nvdisasm does, innermost first. Lines are numbered from 1.
std::string position(const std::vector<std::string>& files) {
  std::string text;
  for (size_t i = 0; i < files.size(); ++i) {
    text += concat("//## File \"", files[i], "\", line ", i + 1);
    text += i + 1 < files.size() ? concat(" inlined at \"", files[i + 1], "\", line ", i + 2, "\n") : "\n";
  }
  return text;
}

constexpr std::string_view kLoop = ".top:\nFCHK P1, R4, R5\n@P0 BRA `(.top)\n";

std::string source_in(const std::string& listing) {
  const auto source = analyze(listing).at(0).findings.at(0).instructions.at(0).source;
  return source ? concat(source->file, ":", source->line) : "none";
}

std::string source_of(const std::vector<std::string>& files) {
  return source_in(concat(position(files), kLoop, "EXIT\n"));
}

TEST(SassSource, LibrariesAreSkipped) {
  for (const char* library :
       {"/usr/local/cuda-13.0/include/cuda_fp16.hpp", "/sw/12.4/include/sm_32_intrinsics.hpp",
        "/env/targets/x86_64-linux/include/cub/block/block_reduce.cuh",
        "/src/cccl/cub/cub/warp/warp_scan.cuh", "third_party/cutlass/include/cute/algorithm/copy.hpp",
        "include/cutlass/functional.h", "/env/site-packages/torch/include/c10/util/Half.h",
        "/env/site-packages/triton/language/standard.py",
        "/env/site-packages/torch/_inductor/runtime/triton_helpers.py",
        "/env/site-packages/opsmith/include/opsmith/device/numeric.cuh"}) {
    EXPECT_EQ(source_of({library, "/src/helper.cuh", "/src/k.cu"}), "/src/helper.cuh:2") << library;
  }
}

TEST(SassSource, AUsersFolderMayHaveALibrarysName) {
  for (const std::string own : {"/home/nvidia/k.cuh", "/src/targets/k.cuh", "/src/cuda/include/cuda_utils.h",
                                "/src/cutlass/examples/k.h", "/src/aten/src/ATen/native/cuda/k.cu"}) {
    EXPECT_EQ(source_of({own, "/src/k.cu"}), own + ":1");
  }
}

TEST(SassSource, ALibrarysOwnKernelGetsItsInnermostLineAboveTheIntrinsics) {
  EXPECT_EQ(
      source_of({"/include/cute/arch/mma.hpp", "/include/cutlass/mainloop.h", "/include/cutlass/kernel.h"}),
      "/include/cutlass/mainloop.h:2");
}

TEST(SassSource, ALibraryFunctionThatIsCalledGetsTheLineOfTheCall) {
  const auto called = [](const std::vector<std::string>& files) {
    return source_in(concat(position({"/src/k.cu"}), "CALL.REL.NOINC `($k$f)\n", position({"/src/exit.cu"}),
                            "EXIT\n$k$f:\n", position(files), kLoop, "RET.REL.NODEC R20 0x0\n"));
  };
  EXPECT_EQ(called({"/usr/local/cuda/include/curand_kernel.h"}), "/src/k.cu:1");
  EXPECT_EQ(called({}), "/src/k.cu:1");
  EXPECT_EQ(called({"/src/f.cuh"}), "/src/f.cuh:1");
}

}  // namespace
}  // namespace opsmith::sass
