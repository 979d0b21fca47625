#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/kernel.h"

namespace opsmith {

/// Where a library that isn't built in came from.
struct Origin {
  std::string source;  ///< its identity: adding another library from the same source replaces it
  std::string binary;  ///< the shared library's path
  std::string digest;  ///< changes whenever its code does
};

/// Knows every operator and its kernels. Thread-safe. Libraries must stay loaded for good, since old
/// callables and captured graphs go on using a replaced one.
class Registry {
 public:
  /// The process's registry, which starts with the built-in operators.
  static Registry& global();

  /// Adds all of a library or, if it throws, nothing. A program adds its own with `add(this_library(), ...)`.
  void add(const Library& library, const Origin& origin);

  /// Sorted by name.
  std::vector<const Operator*> operators() const;
  /// Throws InvalidArgument, listing the operators, if there is none of this name.
  const Operator& find(std::string_view name) const;
  /// Sorted by rank, then name. A replaced operator keeps the kernels that it had.
  std::vector<const Kernel*> kernels(const Operator& op) const;
  /// Empty strings for what is built in.
  Origin origin(const Kernel& kernel) const;
  Origin origin(const Operator& op) const;

  /// Grows with each change, so that caches can tell when they are stale.
  uint64_t generation() const { return generation_; }

 private:
  struct Contents {
    std::map<std::string, const Operator*, std::less<>> operators;
    std::map<const Operator*, std::vector<const Kernel*>> kernels;
    std::map<const void*, Origin> origins;

    void add(const Library& library, const Origin& origin);
    void add(const Kernel& kernel, const Origin& origin);
    void retire(const std::string& source);
    const Operator& find(std::string_view name) const;
  };

  Registry() = default;

  mutable std::mutex mutex_;
  Contents contents_;
  std::atomic<uint64_t> generation_ = 0;
};

}  // namespace opsmith
