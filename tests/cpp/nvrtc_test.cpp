#include <gtest/gtest.h>
#include <unistd.h>

#include "jit/build_cache.h"
#include "jit/nvrtc.h"

namespace opsmith::jit {
namespace {

namespace fs = std::filesystem;

TEST(Nvrtc, FindsTheHeadersFromTheBuildTree) {
  const char* source = R"(
    #include <cuda_fp16.h>
    #include <cutlass/cutlass.h>
    #include <opsmith/device/pdl.cuh>
    #include <cuda/std/cstdint>
    template <class T> __global__ void fill(T* out) { opsmith::device::pdl_wait(); *out = cutlass::NumThreadsPerWarp; })";
  const Binary binary =
      run_nvrtc(source, "fill<__half>", nvrtc_options({.capability = 90, .hopper = true}, ""));
  EXPECT_TRUE(binary.image.starts_with("\177ELF"));
  EXPECT_EQ(binary.symbol, "_Z4fillI6__halfEvPT_");
  EXPECT_TRUE(binary.has_pdl_wait);
}

TEST(BuildCache, BoundsTheCubinsOfAFolder) {
  const Path root = Path(testing::TempDir()) / ("opsmith-cubins-" + std::to_string(getpid()));
  Path folder;
  int recipe = 0;
  // Publishes cubins until `count` have gone to one folder, and returns how many that folder then has.
  const auto publish = [&](int count, size_t bytes) {
    while (count > 0) {
      BuildCache cache(root, "kernel", std::to_string(recipe++), BuildCache::Kind::cubin);
      EXPECT_TRUE(cache.try_lock());
      const Path place = cache.publish_bytes("", {}).value().parent_path();
      if (folder.empty()) folder = place;
      if (place != folder) continue;
      cache.publish_bytes(std::string(bytes, 'x'), {});
      EXPECT_TRUE(cache.find());
      --count;
    }
    size_t cubins = 0;
    for (const auto& file : fs::directory_iterator(folder)) cubins += file.path().extension() == ".cubin";
    return cubins;
  };
  EXPECT_EQ(publish(BuildCache::kEntriesPerFolder + 1, 1), BuildCache::kEntriesPerFolder);
  EXPECT_EQ(publish(3, BuildCache::kCubinBytesPerFolder / 2), 2);
  EXPECT_EQ(publish(1, BuildCache::kCubinBytesPerFolder + 1), 1);
  fs::remove_all(root);
}

}  // namespace
}  // namespace opsmith::jit
