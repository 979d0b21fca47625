#include "opsmith/config.h"

#include <algorithm>
#include <optional>

#include "core/words.h"
#include "opsmith/error.h"

namespace opsmith {
namespace {

std::optional<int64_t> lookup(const Text& text, std::string_view name) {
  for (const std::string_view setting : split(text.c_str(), ',')) {
    if (setting.substr(0, setting.find('=')) == name)
      return parse_number<int64_t>(setting.substr(name.size() + 1));
  }
  return std::nullopt;
}

}  // namespace

Config::Config(std::initializer_list<Setting> settings) {
  for (const Setting& setting : settings) add(setting.name, setting.value);
}

Config Config::parse(const char* text) {
  Config config;
  for (const std::string_view setting : split(text, ',')) {
    const size_t equals = setting.find('=');
    const auto value =
        equals == setting.npos ? std::nullopt : parse_number<int64_t>(setting.substr(equals + 1));
    if (!value) throw InvalidArgument("'", std::string(setting), "' in a configuration is not name=integer");
    config.add(std::string(setting.substr(0, equals)).c_str(), *value);
  }
  return config;
}

Config& Config::add(const char* name, int64_t value) {
  expect(is_identifier(name), "'", name, "' can't name a setting: use letters, digits and underscores");
  expect(!has(name), "configuration ", text_, " already sets ", name);
  text_.add(text_.empty() ? "" : ",", name, "=", value);
  return *this;
}

int64_t Config::operator[](const char* name) const {
  if (const auto value = lookup(text_, name)) return *value;
  throw Unsupported("configuration '", text_, "' doesn't set ", name);
}

int64_t Config::get(const char* name, int64_t fallback) const {
  return lookup(text_, name).value_or(fallback);
}

bool Config::has(const char* name) const { return lookup(text_, name).has_value(); }

bool Config::includes(const Config& other) const {
  const auto own = split(text_.c_str(), ',');
  return std::ranges::all_of(split(other.text_.c_str(), ','),
                             [&](std::string_view setting) { return std::ranges::count(own, setting) > 0; });
}

}  // namespace opsmith
