// Preloaded, it hides the libraries whose names hold LACKING. Built with TURING, it shows a GPU that is too
// old.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace {

bool lacks(const char* what) {
  const char* lacking = std::getenv("LACKING");
  return lacking != nullptr && std::strstr(what, lacking) != nullptr;
}

}  // namespace

extern "C" void* dlopen(const char* file, int flags) noexcept {
  static const auto next = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  return next(file != nullptr && lacks(file) ? "/absent.so" : file, flags);
}

#ifdef TURING
extern "C" cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "Tesla T4"};
  properties->major = 7;
  properties->minor = 5;
  return cudaSuccess;
}
#endif
