#include "opsmith/registry.h"

#include <algorithm>

#include "core/fork.h"
#include "core/words.h"

namespace opsmith {
namespace {

std::string owner(const Origin& origin) { return origin.source.empty() ? "Opsmith itself" : origin.source; }

bool is_kernel_name(std::string_view name) {
  const size_t dot = name.find('.');
  return is_identifier(name.substr(0, dot)) && (dot == name.npos || is_identifier(name.substr(dot + 1)));
}

}  // namespace

Registry& Registry::global() {
  static Registry& registry = *[] {
    auto* built_in = new Registry;
    hold_across_fork(built_in->mutex_);
    built_in->contents_.add(this_library(), {});
    return built_in;
  }();
  return registry;
}

void Registry::add(const Library& library, const Origin& origin) {
  expect(!origin.source.empty(), "a library's origin needs a source");
  expect<Error>(library.abi_version == kAbiVersion, origin.source, " was built for version ",
                library.abi_version, " of Opsmith's ABI, but this is version ", kAbiVersion,
                ": build it again");
  const std::lock_guard lock(mutex_);
  Contents changed = contents_;
  changed.retire(origin.source);
  changed.add(library, origin);
  contents_ = std::move(changed);
  ++generation_;
}

void Registry::Contents::retire(const std::string& source) {
  std::erase_if(operators, [&](const auto& entry) { return origins[entry.second].source == source; });
  for (const auto& [name, op] : operators) {
    std::erase_if(kernels[op], [&](const Kernel* kernel) { return origins[kernel].source == source; });
  }
}

void Registry::Contents::add(const Library& library, const Origin& origin) {
  for (const Operator* op = library.operators; op; op = op->next_in_library()) {
    if (op->defect())
      throw InvalidArgument("operator '", op->name(), "' can't be registered: ", op->defect());
    [[maybe_unused]] const Call defaults(*op);  // throws if one has the wrong type
    origins[op] = origin;
    const auto [entry, added] = operators.emplace(op->name(), op);
    expect(added, "operator '", op->name(), "' is already defined by ", owner(origins[entry->second]));
    kernels[op].clear();
  }
  for (const Kernel* kernel = library.kernels; kernel; kernel = kernel->next_in_library) add(*kernel, origin);
}

void Registry::Contents::add(const Kernel& kernel, const Origin& origin) {
  const std::string_view name = kernel.info.name;
  expect(is_kernel_name(name), "kernel name '", kernel.info.name, "' must be family or family.variant");
  expect(!split(kernel.info.operators).empty(), "kernel '", kernel.info.name, "' names no operator");
  origins[&kernel] = origin;
  for (const std::string_view op : split(kernel.info.operators)) {
    std::vector<const Kernel*>& list = kernels[&find(op)];
    for (const Kernel* other : list) {
      expect(other->info.name != name, std::string(op), " already has a kernel '", kernel.info.name,
             "' from ", owner(origins[other]));
    }
    list.push_back(&kernel);
    std::ranges::sort(
        list, {}, [](const Kernel* k) { return std::pair(k->info.rank, std::string_view(k->info.name)); });
  }
}

const Operator& Registry::Contents::find(std::string_view name) const {
  if (const auto found = operators.find(name); found != operators.end()) return *found->second;
  throw InvalidArgument("there is no operator '", std::string(name), "'; there are ",
                        join(operators, [](const auto& entry) { return entry.first; }));
}

std::vector<const Operator*> Registry::operators() const {
  const std::lock_guard lock(mutex_);
  std::vector<const Operator*> all;
  for (const auto& [name, op] : contents_.operators) all.push_back(op);
  return all;
}

const Operator& Registry::find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  return contents_.find(name);
}

std::vector<const Kernel*> Registry::kernels(const Operator& op) const {
  const std::lock_guard lock(mutex_);
  const auto found = contents_.kernels.find(&op);
  expect<Error>(found != contents_.kernels.end(), "operator '", op.name(), "' is not registered");
  return found->second;
}

Origin Registry::origin(const Kernel& kernel) const {
  const std::lock_guard lock(mutex_);
  return contents_.origins.at(&kernel);
}

Origin Registry::origin(const Operator& op) const {
  const std::lock_guard lock(mutex_);
  return contents_.origins.at(&op);
}

}  // namespace opsmith
