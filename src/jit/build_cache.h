#pragma once

#include <chrono>
#include <vector>

#include "jit/files.h"

namespace opsmith::jit {

/// The libraries built by one recipe (compilers, flags and source paths), one for each content of its inputs.
///
/// An entry is NAME-DIGEST.so, where the digest covers the recipe and the content of every input, and
/// NAME-DIGEST.inputs, which lists those. Both arrive by rename, the list last, so readers need no lock and a
/// killed writer leaves nothing that is believed.
class BuildCache {
 public:
  static constexpr size_t kKeptPerRecipe = 16;

  BuildCache(const Path& root, const std::string& name, const std::string& recipe);
  BuildCache(const BuildCache&) = delete;
  BuildCache& operator=(const BuildCache&) = delete;
  ~BuildCache() { unlock(); }

  /// The library that was built from the inputs as they are now.
  std::optional<Path> find() const;

  /// Claims the right to build; false while another process or thread has it. A dead process has none.
  bool try_lock();
  void unlock();

  /// Stores a library that was built since `try_lock`. An input may be absent, and must then stay so.
  /// Stores nothing if an input has changed since `try_lock`, as the compiler may have seen either content.
  std::optional<Path> publish(const Path& library, const std::vector<Path>& inputs);

 private:
  /// The lists of inputs, most recently used first.
  std::vector<Path> entries() const;
  void write(const Path& file, std::string_view bytes) const;
  void prune() const;

  Path folder_;
  std::string name_;
  std::string recipe_;
  int lock_ = -1;
  std::chrono::system_clock::time_point locked_at_;
};

}  // namespace opsmith::jit
