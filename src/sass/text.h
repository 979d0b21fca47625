// The listing's parsers share these string helpers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "core/words.h"

namespace opsmith::sass {

inline bool is_space(char c) { return c == ' ' || c == '\t' || c == '\f' || c == '\v'; }
inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
inline bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
inline bool is_hex_digit(char c) { return is_digit(c) || (c >= 'a' && c <= 'f') || (c >= 'A' && c <= 'F'); }
inline bool is_symbol_char(char c) {
  return is_digit(c) || is_upper(c) || is_lower(c) || c == '_' || c == '$' || c == '.';
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline std::string_view trim(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

template <class Predicate>
std::string_view take_while(std::string_view text, Predicate accepts) {
  return text.substr(0, std::find_if_not(text.begin(), text.end(), accepts) - text.begin());
}

inline std::string_view first_word(std::string_view text) {
  return take_while(text, [](char c) { return !is_space(c); });
}

/// Removes `prefix` from `text` if it starts with it.
inline bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Returns the text after the first `marker`, or nothing.
inline std::string_view after(std::string_view text, std::string_view marker) {
  const size_t at = text.find(marker);
  return at == std::string_view::npos ? std::string_view() : text.substr(at + marker.size());
}

/// Returns the text before the first `marker`, or all of it.
inline std::string_view before(std::string_view text, std::string_view marker) {
  return text.substr(0, text.find(marker));
}

inline std::optional<std::uint64_t> parse_unsigned(std::string_view digits, int base) {
  return parse_number<std::uint64_t>(digits, base);
}

/// Parses a whole decimal or 0x number, with an optional sign.
inline std::optional<std::int64_t> parse_integer(std::string_view text) {
  const bool negative = consume(text, "-");
  const int base = consume(text, "0x") ? 16 : 10;
  const auto magnitude = parse_unsigned(text, base);
  if (!magnitude) return std::nullopt;
  return static_cast<std::int64_t>(negative ? 0 - *magnitude : *magnitude);
}

/// Parses the size or count that `text` starts with.
inline std::optional<int> leading_count(std::string_view text) {
  constexpr std::int64_t kLargest = 1 << 30;
  const auto value =
      parse_integer(take_while(trim(text), [](char c) { return is_hex_digit(c) || c == 'x'; }));
  if (!value || *value < 0 || *value > kLargest) return std::nullopt;
  return static_cast<int>(*value);
}

/// Calls `visit` with each line, whether lines end in LF, CRLF or CR.
template <class Visitor>
void for_each_line(std::string_view text, Visitor visit) {
  while (!text.empty()) {
    const std::string_view line = take_while(text, [](char c) { return c != '\n' && c != '\r'; });
    visit(line);
    text.remove_prefix(line.size());
    if (!consume(text, "\r\n") && !text.empty()) text.remove_prefix(1);
  }
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// Returns text such as "1 store" or "4 stores".
inline std::string counted(size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

}  // namespace opsmith::sass
