#include "tune/winners.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "dispatch/selector.h"
#include "opsmith/registry.h"
#include "opsmith/vendor/loader.h"
#include "tune/kernel_cache.h"
#include "tune/likeness.h"
#include "tune/store.h"

namespace opsmith::tune {
namespace {

constexpr std::pair<std::string_view, vendor::Name> kLibraries[] = {{"cublas", vendor::Name::cublas},
                                                                    {"cublaslt", vendor::Name::cublaslt},
                                                                    {"cudnn", vendor::Name::cudnn},
                                                                    {"cusparse", vendor::Name::cusparse}};

std::string describe(Device device) {
  if (!device.is_cuda()) return "cpu";
  const Gpu& card = gpu(device);
  const char* hidden = card.capability == 90 && !card.hopper ? ", Hopper kernels hidden" : "";
  return Text(card.name, ", sm_", card.capability, ", ", card.multiprocessors, " SMs", hidden).c_str();
}

/// It loads the library, so it is asked only about those that an entry names.
std::optional<std::string> installed_version(vendor::Name library) {
  try {
    return vendor::version_of(library).c_str();
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

/// A built-in kernel is named after its library. Anyone else's could call any.
bool may_call(const Kernel& kernel, std::string_view library) {
  if (kernel.info.device != DeviceKind::cuda) return false;
  const std::string_view family = family_of(kernel);
  return family.substr(0, family.find('_')) == library || !Registry::global().origin(kernel).source.empty();
}

/// A library that is missing here makes nothing stale: its kernels decline, and the others' times hold.
bool has_current_libraries(const Entry& entry) {
  return std::ranges::all_of(kLibraries, [&](const auto& library) {
    const auto stored = entry.libraries.find(library.first);
    return stored == entry.libraries.end() ||
           installed_version(library.second).value_or(stored->second) == stored->second;
  });
}

std::vector<const Kernel*> allowed_kernels(const Problem& problem, const Selector& selector) {
  std::vector<const Kernel*> kernels = Registry::global().kernels(problem.op());
  std::erase_if(kernels, [&](const Kernel* kernel) {
    return !selector.allows(*kernel) || kernel->info.device != problem.device().kind ||
           (problem.saves() && !kernel->info.saves);
  });
  return kernels;
}

bool entered(const Entry& entry, const Kernel& kernel) {
  const auto stored = entry.kernels.find(kernel.info.name);
  return stored != entry.kernels.end() && stored->second == version_of(kernel);
}

std::optional<Candidate> winner_in(const Entry& entry, const std::vector<const Kernel*>& allowed) {
  for (const Entry::Place& place : entry.ranking) {
    const auto kernel =
        std::ranges::find(allowed, place.kernel, [](const Kernel* k) { return k->info.name; });
    if (kernel == allowed.end()) continue;  // not selected, or not loaded in this process
    if (!entered(entry, **kernel)) return std::nullopt;
    return Candidate{*kernel, Config::parse(place.config.c_str()),
                     static_cast<double>(place.nanoseconds) * 1e-9};
  }
  return std::nullopt;
}

std::optional<Candidate> first_winner(const std::vector<Entry>& entries, const Problem& problem,
                                      std::string_view selector_text, bool against_all) {
  if (entries.empty()) return std::nullopt;
  const Selector selector(selector_text);
  for (const Entry& entry : entries) {
    // A race among all kernels also found the best of each family.
    const bool covers =
        entry.selector == selector_text || (entry.selector.empty() && selector.settings.text().empty());
    if (!covers || !has_current_libraries(entry)) continue;
    load_cached_winner(problem.op(), entry, selector);
    const std::vector<const Kernel*> allowed = allowed_kernels(problem, selector);
    if (against_all && !std::ranges::all_of(allowed, [&](const Kernel* k) { return entered(entry, *k); }))
      continue;
    if (auto winner = winner_in(entry, allowed)) return winner;
  }
  return std::nullopt;
}

}  // namespace

void store_winners(const Problem& problem, std::string_view selector, const std::vector<Trial>& trials) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  Entry entry{.problem = Text(problem).c_str(),
              .device = describe(problem.device()),
              .selector = std::string(selector),
              .time = std::chrono::duration_cast<std::chrono::microseconds>(now).count()};
  entry.likeness = likeness_of(problem, entry.device);
  const std::vector<const Kernel*> kernels = allowed_kernels(problem, Selector(selector));
  for (const Kernel* kernel : kernels) entry.kernels[kernel->info.name] = version_of(*kernel);
  for (const auto& library : kLibraries) {
    if (std::ranges::none_of(kernels, [&](const Kernel* k) { return may_call(*k, library.first); })) continue;
    entry.libraries.emplace(library.first, installed_version(library.second).value_or("missing"));
  }
  for (const Trial& trial : trials) {
    const char* name = trial.candidate.kernel->info.name;
    if (trial.outcome != Trial::Outcome::finalist ||
        std::ranges::count(entry.ranking, name, &Entry::Place::kernel))
      continue;
    entry.ranking.push_back({name, trial.candidate.config.text().c_str(), std::llround(trial.seconds * 1e9)});
  }
  save_entry(entry);
}

std::optional<Candidate> stored_winner(const Problem& problem, std::string_view selector, bool against_all) {
  return first_winner(find_entries(Text(problem).c_str(), describe(problem.device())), problem, selector,
                      against_all);
}

std::optional<Candidate> nearby_winner(const Problem& problem, std::string_view selector, bool against_all) {
  const std::string device = describe(problem.device());
  const std::vector<Entry> entries = find_nearby_entries(likeness_of(problem, device), device);
  const std::optional<Candidate> winner = first_winner(entries, problem, selector, against_all);
  // A kernel that was added to the operator runs only on problems for which a race has checked its results.
  const Registry& registry = Registry::global();
  const bool is_own =
      winner && registry.origin(*winner->kernel).source == registry.origin(problem.op()).source;
  return is_own ? winner : std::nullopt;
}

}  // namespace opsmith::tune
