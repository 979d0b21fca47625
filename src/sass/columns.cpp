#include "sass/columns.h"

#include <algorithm>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

bool is_csv_row(std::string_view line) {
  const std::string_view number = take_while(line, [](char c) { return is_hex_digit(c) || c == 'x'; });
  return line.starts_with('"') ||
         (!number.empty() && is_digit(number[0]) && line.substr(number.size()).starts_with(','));
}

// Removes row numbers, addresses and scheduling codes from the front of a line, and returns the address.
std::optional<std::uint64_t> consume_leading_columns(std::string_view& line) {
  constexpr size_t kHalfAddressDigits = 8;
  std::optional<std::uint64_t> address;
  bool after_high_half = false;
  consume(line, "=>");
  for (line = trim(line); !line.empty(); line = trim(line)) {
    std::string_view word = first_word(line);
    size_t width = word.size();
    if (line.starts_with("/*")) {  // /*0a30*/
      word = before(line, "*/");
      width = std::min(word.size() + 2, line.size());
      address = parse_unsigned(trim(word.substr(std::min<size_t>(2, word.size()))), 16);
    } else if (line.starts_with('<') && contains(line, ">:")) {  // cuda-gdb: <kernel+16>:
      width = line.find(">:") + 2;
    } else if (std::ranges::count(word, ':') < 4) {  // more colons make a scheduling code, --:-:-:-:2
      if (word.ends_with(':')) word.remove_suffix(1);
      const bool prefixed = consume(word, "0x");
      const auto number = parse_unsigned(word, 16);
      // FADD and DADD are hexadecimal numbers too.
      if (!number || (!prefixed && is_upper(word[0]) && !after_high_half)) break;
      // Nsight Compute writes an address in halves, 00007f12 34560000. A short decimal is a row number.
      const bool half = !prefixed && word.size() == kHalfAddressDigits;
      if (after_high_half && !half) break;
      if (after_high_half) {
        address = address.value_or(0) << 32 | *number;
      } else if (prefixed || word.size() >= kHalfAddressDigits || (word.size() >= 4 && word[0] == '0') ||
                 address.has_value() || !std::ranges::all_of(word, is_digit)) {
        address = number;
      }
      after_high_half = half && !after_high_half;
    }
    line.remove_prefix(width);
  }
  return address;
}

// Cuts off a profiler's metric columns, which follow a tab or a run of spaces.
std::string_view without_metrics(std::string_view text) {
  int words = text.starts_with('@') ? -1 : 0;
  for (size_t at = 0; at < text.size();) {
    at += first_word(text.substr(at)).size();
    ++words;
    const std::string_view gap = take_while(text.substr(at), is_space);
    const std::string_view next = first_word(text.substr(at + gap.size()));
    const bool wide = gap.size() > 1 || gap == "\t";
    const bool figure = !next.empty() && (is_digit(next[0]) || next == "-") && !next.starts_with("0x");
    const bool word = next.size() > 2 && is_upper(next[0]) && is_lower(next[1]);  // "Global", "Load"
    if (wide && words > 0 && text[at - 1] != ',' && (figure || word || (words > 1 && contains(gap, "\t")))) {
      return text.substr(0, at);
    }
    at += gap.size();
  }
  return text;
}

}  // namespace

std::string plain_columns(std::string_view line) {
  const bool csv = is_csv_row(trim(line));
  std::string plain;
  plain.reserve(line.size());
  bool quoted = false;
  while (!line.empty()) {
    if (consume(line, "\xC2\xA0") || consume(line, "\xEF\xBB\xBF")) {
      plain += ' ';
      continue;
    }
    if (consume(line, "\x1b[")) {
      line.remove_prefix(take_while(line, [](char c) { return is_digit(c) || c == ';'; }).size());
      consume(line, "m");
      continue;
    }
    const char c = line.front();
    line.remove_prefix(1);
    if (csv && c == '"') {
      quoted = !quoted;
    } else {
      plain += csv && c == ',' && !quoted ? '\t' : c;
    }
  }
  return plain;
}

std::optional<Instruction> read_instruction_line(std::string_view line) {
  const bool address_in_comment = line.starts_with("/*");
  const auto address = consume_leading_columns(line);
  const bool terminated = contains(line, ";");
  std::string_view text = trim(before(before(before(line, ";"), "/*"), "//"));
  if (!terminated) text = without_metrics(text);
  auto instruction = parse_instruction(text, address_in_comment && terminated);
  if (instruction) instruction->address = address;
  return instruction;
}

}  // namespace opsmith::sass
