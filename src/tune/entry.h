#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace opsmith::tune {

inline constexpr int kStoreFormat = 1;

/// One race's result, as the store keeps it.
struct Entry {
  using Versions = std::map<std::string, std::string, std::less<>>;
  struct Place {
    std::string kernel;
    std::string config;
    int64_t nanoseconds = 0;
  };

  std::string problem;
  std::string device;
  std::string selector;
  Versions libraries;
  Versions kernels;            ///< all that were asked, whatever they answered
  std::vector<Place> ranking;  ///< the best finalist of each kernel, the winner first
  int64_t time = 0;            ///< microseconds since 1970
  std::string likeness;        ///< see likeness.h; without one, it serves only its own problem
};

/// One line of JSON, with the format's version and a checksum.
std::string to_line(const Entry& entry);
/// Throws an Error that says what is wrong with the line.
Entry parse_entry(std::string_view line);

/// 16 hexadecimal digits of FNV-1a, which is the same in every process and on every machine.
std::string digest(std::string_view bytes);

}  // namespace opsmith::tune
