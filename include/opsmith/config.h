#pragma once

#include <initializer_list>

#include "opsmith/text.h"

namespace opsmith {

/// Named integers that pick one variant of a kernel or format. Its text, such as "tile_m=128,stages=4",
/// is what the tuning store keeps and what `kernel="name:..."` takes.
class Config {
 public:
  struct Setting {
    const char* name;
    int64_t value;
  };

  Config() = default;
  Config(std::initializer_list<Setting> settings);
  /// The inverse of `text`. Throws InvalidArgument on anything else.
  static Config parse(const char* text);

  /// Adds a setting that isn't there yet.
  Config& add(const char* name, int64_t value);
  /// Throws Unsupported if the setting is absent, so that a stale configuration is declined.
  int64_t operator[](const char* name) const;
  int64_t get(const char* name, int64_t fallback) const;
  bool has(const char* name) const;
  /// Whether every setting of `other` is here, with the same value.
  bool includes(const Config& other) const;

  const Text& text() const { return text_; }
  bool operator==(const Config& other) const { return text_ == other.text_; }

 private:
  Text text_;
};

}  // namespace opsmith
