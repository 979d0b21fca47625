// Planner::compile looks for a kernel in the process, then on disk, and runs NVRTC only if neither has it.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <thread>

#include "core/fork.h"
#include "core/messages.h"
#include "cuda/device.h"
#include "jit/build_cache.h"
#include "jit/includes.h"
#include "jit/nvrtc.h"
#include "opsmith/kernel.h"

namespace opsmith::jit {
namespace {

// A stored binary is its image and one more line. NVIDIA's tools ignore that line, and read it as a cubin.
std::string serialize(const Binary& binary) {
  return binary.image + (binary.has_pdl_wait ? "\n1" : "\n0") + binary.symbol;
}

std::optional<Binary> find_binary(const BuildCache& cache) {
  const std::string bytes = contents_of(cache.find().value_or("")).value_or("");
  const size_t end = bytes.rfind('\n');
  if (end == bytes.npos || end + 2 > bytes.size()) return std::nullopt;
  return Binary{bytes.substr(0, end), bytes.substr(end + 2), bytes[end + 1] == '1'};
}

/// Returns the binary from the disk cache, or compiles it and stores it there.
Binary cached_binary(const char* source, const char* name, const std::vector<std::string>& options,
                     const Includes& includes) {
  if (!includes.complete) return run_nvrtc(source, name, options);
  std::string recipe = nvrtc_identity() + '\n' + digest_of(source) + '\n' + name;
  for (const std::string& option : options) recipe.append("\n").append(option);
  for (const auto& [file, state] : includes.files) recipe.append("\n").append(file).append(" ").append(state);
  BuildCache cache(cache_folder() / "nvrtc", "kernel", digest_of(recipe), BuildCache::Kind::cubin);
  if (auto found = find_binary(cache)) return *std::move(found);

  // A cache that can't be written costs only time, so it gets a warning.
  const auto try_to = [&](const auto& write) {
    try {
      write();
      return true;
    } catch (const Error&) {
      cache.unlock();
      warn(Text("compiled kernels can't be stored in ", cache_folder().native(),
                ", so each process compiles them again: set OPSMITH_CACHE to a writable folder"));
      return false;
    }
  };
  bool is_locked = false;
  while (try_to([&] { is_locked = cache.try_lock(); }) && !is_locked) {
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (auto found = find_binary(cache)) return *std::move(found);
  Binary binary = run_nvrtc(source, name, options);
  // If a header was edited during the compilation, NVRTC may have read either version.
  if (is_locked && scan_includes(source, options) == includes) {
    try_to([&] { cache.publish_bytes(serialize(binary), {}); });
  }
  return binary;
}

CompiledKernel load(Device device, Binary binary) {
  const OutsideCapture outside(device);
  const auto& image = *new std::string(std::move(binary.image));  // kept for as long as the library
  cudaLibrary_t library = nullptr;
  OPSMITH_CUDA(cudaLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  cudaKernel_t kernel = nullptr;
  OPSMITH_CUDA(cudaLibraryGetKernel(&kernel, library, binary.symbol.c_str()));
  // CUDA loads code lazily. This call loads it now, rather than at a first launch that may be captured.
  cudaFuncAttributes attributes{};
  OPSMITH_CUDA(cudaFuncGetAttributes(&attributes, kernel));
  return {kernel, binary.has_pdl_wait};
}

struct LoadedKernel {
  CompiledKernel kernel;
  Includes includes;  ///< These are only the user's. Installed headers don't change under a running process.

  bool is_current() const {
    return std::ranges::all_of(includes.files,
                               [](const auto& file) { return state_of(file.first) == file.second; });
  }
};

ForkSafeMutex loaded_mutex;
auto& loaded_kernels = *new std::map<std::string, std::shared_ptr<const LoadedKernel>>;

std::shared_ptr<const LoadedKernel> find_loaded(const std::string& key) {
  const std::lock_guard lock(loaded_mutex);
  const auto found = loaded_kernels.find(key);
  return found == loaded_kernels.end() ? nullptr : found->second;
}

bool is_installed(const std::string& file) {
  return std::ranges::any_of(installed_includes(),
                             [&](const Path& folder) { return file.starts_with(folder.native() + "/"); });
}

}  // namespace
}  // namespace opsmith::jit

opsmith::CompiledKernel opsmith::Planner::compile(const char* source, const char* name,
                                                  const char* options) const {
  using namespace jit;
  const Device device = context().device;
  expect(source && name && *name && options, "Planner::compile needs a source, a kernel's name and options");
  expect<Error>(device.is_cuda(), "kernel ", name, " is CUDA, so it can't be compiled for a plan on the CPU");
  const bool capturing = context().capturing();
  const std::string key = std::to_string(device.index) + '\0' + name + '\0' + options + '\0' + source;
  const auto known = find_loaded(key);
  if (known && (known->includes.complete || capturing) && known->is_current()) return known->kernel;
  expect<Error>(
      !capturing, "kernel ", name,
      " can't be compiled or loaded during graph capture: make the same call once before capturing");

  const std::vector<std::string> all_options = nvrtc_options(context().gpu(), options);
  Includes includes = scan_includes(source, all_options);
  const CompiledKernel kernel = load(device, cached_binary(source, name, all_options, includes));
  std::erase_if(includes.files, [](const auto& file) { return is_installed(file.first); });
  auto entry = std::make_shared<const LoadedKernel>(LoadedKernel{kernel, std::move(includes)});
  const std::lock_guard lock(loaded_mutex);
  loaded_kernels[key] = std::move(entry);
  return kernel;
}
