#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

/// The non-empty pieces of `text` between separators.
inline std::vector<std::string_view> split(std::string_view text, char separator = ' ') {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) pieces.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

/// The items' names, separated by commas.
template <class Items, class Name>
std::string join(const Items& items, Name name) {
  std::string joined;
  for (const auto& item : items) (joined += joined.empty() ? "" : ", ") += name(item);
  return joined;
}

template <class Items>
std::string join(const Items& items) {
  return join(items, [](const auto& item) { return item; });
}

/// Returns nothing unless all of `text` is one number. An integer may be given a base.
template <class Number>
std::optional<Number> parse_number(std::string_view text, auto... base) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

inline bool is_identifier(std::string_view name) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  return !name.empty() && name.find_first_not_of(kAllowed) == name.npos && (name[0] < '0' || name[0] > '9');
}

}  // namespace opsmith
