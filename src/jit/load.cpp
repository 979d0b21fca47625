#include "jit/load.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/words.h"
#include "opsmith/registry.h"

namespace opsmith::jit {
namespace {

constexpr std::string_view kEntryPrefix = "opsmith_library_v";

/// Reads the ABI version from the file, because dlopen would already run the library's constructors.
void expect_our_abi(const std::string& bytes, const std::string& source) {
  const size_t found = bytes.find(kEntryPrefix);
  expect<Error>(found != std::string::npos, source,
                " is not an Opsmith library: none of its files includes opsmith/entry.h");
  const long version = std::strtol(&bytes[found + kEntryPrefix.size()], nullptr, 10);
  expect<Error>(version == kAbiVersion, source, " was built for version ", version,
                " of Opsmith's ABI, but this is version ", kAbiVersion, ": build it again");
}

/// The dynamic linker would crash on a truncated file. The section table comes last, so it shows the size.
void expect_whole(const std::string& bytes, const std::string& source) {
  Elf64_Ehdr header{};
  if (!bytes.starts_with(ELFMAG)) return;
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  expect<Error>(header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize <= bytes.size(), source,
                " is cut short: build or copy it again");
}

const Library& open_library(const Path& binary, const std::string& source) {
  const std::string bytes = contents_of(binary).value_or("");
  expect_whole(bytes, source);
  expect_our_abi(bytes, source);
  void* handle = dlopen(binary.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle ? dlsym(handle, Text(kEntryPrefix.data(), kAbiVersion).c_str()) : nullptr;
  if (!entry) throw Error(source, " can't be loaded: ", dlerror());
  return *reinterpret_cast<const Library* (*)()>(entry)();
}

/// Returns whether the whole library is already registered. Adding it again would discard valid plans.
bool is_registered(const Library& library, const Registry& registry) {
  const std::vector<const Operator*> operators = registry.operators();
  for (const Operator* op = library.operators; op; op = op->next_in_library()) {
    if (!std::ranges::count(operators, op)) return false;
  }
  for (const Kernel* kernel = library.kernels; kernel; kernel = kernel->next_in_library) {
    const auto has_kernel = [&](const Operator* op) {
      return std::ranges::count(registry.kernels(*op), kernel) > 0;
    };
    const auto wanted = std::ssize(split(kernel->info.operators));
    if (wanted == 0 || std::ranges::count_if(operators, has_kernel) != wanted) return false;
  }
  return true;
}

}  // namespace

std::vector<const Operator*> load_library(const Path& binary, const std::string& source,
                                          const std::string& digest) {
  const Library& library = open_library(binary, source);
  expect(library.operators || library.kernels, source,
         " defines nothing to register: it needs an Operator or a KernelOf at namespace scope");
  Registry& registry = Registry::global();
  if (!is_registered(library, registry)) {
    registry.add(
        library,
        {.source = source, .binary = binary, .digest = digest.empty() ? binary.stem().native() : digest});
  }

  std::set<std::string_view> names;
  for (const Operator* op = library.operators; op; op = op->next_in_library()) names.insert(op->name());
  for (const Kernel* kernel = library.kernels; kernel; kernel = kernel->next_in_library) {
    for (const std::string_view name : split(kernel->info.operators)) names.insert(name);
  }
  std::vector<const Operator*> operators(names.size());
  std::ranges::transform(names, operators.begin(),
                         [&](std::string_view name) { return &registry.find(name); });
  return operators;
}

}  // namespace opsmith::jit
