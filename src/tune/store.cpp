#include "tune/store.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <random>
#include <ranges>

#include "core/fork.h"
#include "core/messages.h"
#include "jit/files.h"
#include "opsmith/error.h"
#include "tune/likeness.h"

namespace opsmith::tune {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestEntry = 1 << 20;
constexpr int kMostNeighbours = 8;

fs::path store_folder() { return jit::cache_folder() / "tuning" / Text("v", kStoreFormat).c_str(); }

/// It has an empty file for each problem, named "<likeness>-<the problem's folder>", so that a search for
/// nearby problems reads only names.
fs::path index_folder() { return store_folder().parent_path() / "nearby"; }

fs::path folder_for(const std::string& problem, const std::string& device) {
  return store_folder() / digest(problem + "\n" + device);
}

fs::path path_of(const Entry& entry) {
  std::string variant = entry.selector;
  for (const auto& [library, version] : entry.libraries) variant.append("\n").append(library).append(version);
  return folder_for(entry.problem, entry.device) / (digest(variant) + ".json");
}

Entry read_entry(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  expect<Error>(!error, error.message());
  expect<Error>(size <= kLargestEntry, "it is too large to be one");
  std::ifstream file(path, std::ios::binary);
  expect<Error>(file.is_open(), std::strerror(errno));
  return parse_entry(std::string(std::istreambuf_iterator<char>(file), {}));
}

std::vector<Entry> read_folder(const fs::path& folder) {
  std::vector<Entry> entries;
  for (const fs::path& path : jit::files_in(folder)) {
    if (path.extension() != ".json") continue;
    try {
      entries.push_back(read_entry(path));
    } catch (const Error& damage) {
      warn(Text("ignoring the damaged tuning result ", path.string(), ": ", damage.what()));
    }
  }
  return entries;
}

void write_entry(const Entry& entry) {
  const fs::path path = path_of(entry);
  // Process ids aren't unique among the machines that may share a cache.
  std::random_device random;
  const fs::path draft = Text(path.string(), ".", random(), "-", random(), ".tmp").c_str();
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error) error = jit::write_atomically(path, draft, to_line(entry));
  if (error) throw Error("can't write tuning results in ", store_folder().string(), ": ", error.message());
  if (entry.likeness.empty()) return;
  const fs::path name = index_folder() / (entry.likeness + "-" + path.parent_path().filename().string());
  fs::create_directories(name.parent_path(), error);
  const std::ofstream created(name);
}

bool has_as_new(const Entry& entry) {
  try {
    return read_entry(path_of(entry)).time >= entry.time;
  } catch (const Error&) {
    return false;
  }
}

ForkSafeMutex memory_mutex;  // guards the entries that exist only in this process
/// The entries that couldn't be written, by the paths that they would have had.
auto& unsaved = *new std::map<fs::path, Entry>;
/// The entries that came with a wheel, by problem.
auto& shipped = *new std::multimap<std::string, Entry>;

/// Warns of the lines that are unusable, and counts them.
std::vector<Entry> parse_lines(std::string_view lines, const std::string& source, int& unusable) {
  std::vector<Entry> entries;
  for (int number = 1; !lines.empty(); ++number) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    if (line.find_first_not_of(" \t\r") == line.npos) continue;
    try {
      entries.push_back(parse_entry(line));
    } catch (const Error& damage) {
      ++unusable;
      warn(Text("ignoring line ", number, " of ", source, ": ", damage.what()));
    }
  }
  return entries;
}

/// Release 0.1.0 stored a layer that saves its sums as a problem of a separate operator. Returns the text
/// under which it stored this problem, if that differs.
std::optional<std::string> former_text_of(const std::string& problem) {
  const std::string op = problem.substr(0, problem.find('('));
  if ((op != "linear" && op != "gated_linear") || problem.find(", sums=") == problem.npos)
    return std::nullopt;
  return "_" + op + "_training" + problem.substr(op.size());
}

std::string renamed(const std::string& kernel) {
  return kernel == "cute.hopper" ? "cute.hopper_training" : kernel == "cpu" ? "cpu.two_passes" : kernel;
}

/// Gives an entry from that release today's problem and kernel names.
Entry migrated(Entry entry, const std::string& problem) {
  entry.problem = problem;
  Entry::Versions kernels;
  for (const auto& [kernel, version] : entry.kernels) kernels[renamed(kernel)] = version;
  entry.kernels = std::move(kernels);
  for (Entry::Place& place : entry.ranking) place.kernel = renamed(place.kernel);
  return entry;
}

}  // namespace

std::vector<Entry> find_entries(const std::string& problem, const std::string& device) {
  const fs::path folder = folder_for(problem, device);
  std::vector<Entry> entries = read_folder(folder);
  {
    const std::lock_guard lock(memory_mutex);
    for (const auto& [path, entry] : unsaved) {
      if (path.parent_path() == folder) entries.push_back(entry);
    }
    const auto [first, last] = shipped.equal_range(problem);
    for (auto found = first; found != last; ++found) entries.push_back(found->second);
  }
  std::erase_if(entries,
                [&](const Entry& entry) { return entry.problem != problem || entry.device != device; });
  if (const auto former = former_text_of(problem)) {
    for (const Entry& entry : find_entries(*former, device)) entries.push_back(migrated(entry, problem));
  }
  std::ranges::stable_sort(entries, std::greater(), &Entry::time);
  return entries;
}

std::vector<Entry> find_nearby_entries(const std::string& likeness, const std::string& device) {
  if (likeness.empty()) return {};
  const std::string kind = likeness.substr(0, likeness.find('/') + 1);
  std::multimap<int, std::string> folders;
  for (const fs::path& path : jit::files_in(index_folder() / kind)) {
    const std::string name = path.filename();
    const size_t dash = name.find('-');
    if (const auto distance = distance_between(likeness, kind + name.substr(0, dash)))
      folders.emplace(*distance, name.substr(dash + 1));
  }
  std::vector<Entry> entries;
  for (const std::string& folder : folders | std::views::values | std::views::take(kMostNeighbours))
    std::ranges::move(read_folder(store_folder() / folder), std::back_inserter(entries));
  const auto is_near = [&](const Entry& entry) {
    return entry.device == device && distance_between(likeness, entry.likeness);
  };
  std::erase_if(entries, std::not_fn(is_near));
  const std::lock_guard lock(memory_mutex);
  for (const auto& [path, entry] : unsaved) {
    if (is_near(entry) && path == path_of(entry)) entries.push_back(entry);
  }
  std::ranges::copy_if(shipped | std::views::values, std::back_inserter(entries), is_near);
  std::ranges::stable_sort(entries, {}, [&](const Entry& entry) {
    return std::pair(distance_between(likeness, entry.likeness), -entry.time);
  });
  return entries;
}

void save_entry(const Entry& entry) {
  try {
    write_entry(entry);
  } catch (const Error& refusal) {
    {
      const std::lock_guard lock(memory_mutex);
      unsaved[path_of(entry)] = entry;
    }
    warn(Text(refusal.what(), ". They will last only as long as this process"));
  }
}

bool has_unsaved_entries() {
  const std::lock_guard lock(memory_mutex);
  return !unsaved.empty();
}

std::string export_store() {
  std::map<fs::path, Entry> entries;
  for (const fs::path& folder : jit::files_in(store_folder())) {
    for (const Entry& entry : read_folder(folder)) entries[path_of(entry)] = entry;
  }
  const std::lock_guard lock(memory_mutex);
  for (const auto& [path, entry] : unsaved) {
    if (path == path_of(entry)) entries[path] = entry;  // else OPSMITH_CACHE has changed since
  }
  std::string lines;
  for (const auto& [path, entry] : entries) lines += to_line(entry);
  return lines;
}

Merged merge_into_store(std::string_view lines, const std::string& source) {
  Merged merged;
  for (const Entry& entry : parse_lines(lines, source, merged.unusable)) {
    if (has_as_new(entry)) {
      ++merged.kept;
    } else {
      write_entry(entry);
      ++merged.added;
    }
  }
  return merged;
}

void add_shipped_entries(std::string_view lines, const std::string& source) {
  int unusable = 0;
  const std::vector<Entry> entries = parse_lines(lines, source, unusable);
  const std::lock_guard lock(memory_mutex);
  for (const Entry& entry : entries) shipped.emplace(entry.problem, entry);
}

}  // namespace opsmith::tune
