#include "tune/kernel_cache.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>

#include "core/messages.h"
#include "jit/build_cache.h"
#include "jit/load.h"
#include "opsmith/registry.h"

namespace opsmith::tune {
namespace {

/// The digest of the library that this code is in.
const std::string& engine_digest() {
  // A static's own guard would stay locked in a child that was forked while the library was being read.
  static std::atomic<const std::string*> digest = nullptr;
  if (!digest) {
    Dl_info library{};
    dladdr(reinterpret_cast<const void*>(&engine_digest), &library);
    digest = new std::string(jit::digest_of(jit::contents_of(library.dli_fname).value_or(OPSMITH_VERSION)));
  }
  return *digest;
}

/// A kernel shares structures with the engine and a meaning with its operator, so it is cached per build of
/// each. The version, which may come from anyone's export, is hashed and never becomes part of a path.
jit::BuildCache cache_for(const Operator& op, const std::string& version) {
  const Text key(engine_digest(), "\n", Registry::global().origin(op).digest, "\n", version);
  return {jit::cache_folder() / "kept", "kernel", key.c_str()};
}

bool try_to_load(const Operator& op, const std::string& version) {
  const auto binary = cache_for(op, version).find();
  if (!binary) return false;
  try {
    jit::load_library(*binary, *binary, version.substr(version.find('-') + 1));
    return true;
  } catch (const Error& refusal) {
    warn(Text("ignoring a kept kernel of ", op.name(), ": ", refusal.what()));
    return false;
  }
}

}  // namespace

std::string version_of(const Kernel& kernel) {
  const std::string code = Registry::global().origin(kernel).digest;
  return std::to_string(kernel.info.version) + (code.empty() ? "" : "-" + code);
}

void cache_kernel(const Operator& op, const Kernel& kernel) {
  jit::BuildCache cache = cache_for(op, version_of(kernel));
  // Whoever else has the lock is caching the same kernel.
  if (!cache.find() && cache.try_lock()) cache.publish(Registry::global().origin(kernel).binary, {});
}

void load_cached_winner(const Operator& op, const Entry& entry, const Selector& selector) {
  const Registry& registry = Registry::global();
  // A library adds its kernels by the operator's name, which may by now mean a newer version.
  if (!std::ranges::count(registry.operators(), &op)) return;
  const std::vector<const Kernel*> loaded = registry.kernels(op);
  for (const Entry::Place& place : entry.ranking) {
    if (!selector.allows(place.kernel)) continue;
    if (std::ranges::count(loaded, place.kernel, [](const Kernel* k) { return k->info.name; })) return;
    const auto version = entry.kernels.find(place.kernel);
    if (version != entry.kernels.end() && try_to_load(op, version->second)) return;
  }
}

}  // namespace opsmith::tune
