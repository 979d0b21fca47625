// Reads an instruction from among the columns that disassemblers, profilers and debuggers print around it.
#include <algorithm>
#include <bit>

#include "sass/instruction.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

using Kind = Operand::Kind;

std::optional<int> register_number(std::string_view name) {
  const int first = consume(name, "U") ? kFirstUniformRegister : 0;
  if (!consume(name, "R")) return std::nullopt;
  const auto number = parse_unsigned(name, 10);
  if (!number || *number >= kFirstUniformRegister) return std::nullopt;
  return first + static_cast<int>(*number);
}

std::optional<int> predicate_number(std::string_view name) {
  const int first = consume(name, "U") ? kTruePredicate + 1 : 0;
  if (name == "PT") return kTruePredicate;
  if (name.size() != 2 || name[0] != 'P' || name[1] < '0' || name[1] > '6') return std::nullopt;
  return first + (name[1] - '0');
}

// Parses the inside of an address such as [R4.X4+UR5+-0x10].
void read_address(std::string_view terms, Operand& operand) {
  while (!terms.empty()) {
    const size_t end = std::min(terms.find_first_of("+-", 1), terms.size());
    const std::string_view term = trim(terms.substr(0, end));
    terms.remove_prefix(end);
    consume(terms, "+");
    terms = trim(terms);
    if (const auto offset = parse_integer(term)) {
      operand.value = static_cast<std::int32_t>(*offset);
    } else if (const auto reg = register_number(before(term, "."))) {
      (operand.reg == kNoRegister ? operand.reg : operand.uniform) = *reg;
      if (const auto scale = leading_count(after(term, ".X"))) operand.scale = std::clamp(*scale, 1, 16);
    }
  }
}

Operand parse_operand(std::string_view token) {
  Operand operand;
  if (const auto integer = parse_integer(token)) {
    operand.kind = Kind::kInteger;
    operand.value = *integer;
    return operand;
  }
  if (const auto real = parse_number<double>(token)) {
    operand.kind = Kind::kFloat;
    operand.value = std::bit_cast<std::int64_t>(*real);
    return operand;
  }
  if (consume(token, "`(")) {
    operand.kind = Kind::kLabel;
    operand.label = token.substr(0, token.rfind(')'));
    return operand;
  }
  operand.negated = consume(token, "-") || consume(token, "!");
  operand.modified = consume(token, "~") || consume(token, "|");
  const std::string_view name = before(before(token, "."), "|");
  if (const size_t bracket = token.rfind('['); bracket != std::string_view::npos) {
    operand.kind = token.starts_with("c[") || token.starts_with("cx[") ? Kind::kConstant : Kind::kMemory;
    read_address(before(token.substr(bracket + 1), "]"), operand);
  } else if (name == "RZ" || name == "URZ" || name == "SRZ") {
    operand.kind = Kind::kInteger;
  } else if (const auto reg = register_number(name)) {
    operand.kind = Kind::kRegister;
    operand.reg = *reg;
    const std::string_view suffix = token.substr(name.size());
    operand.modified |= !suffix.empty() && suffix != ".reuse";
    if (contains(suffix, ".H1_H1")) operand.value = 1;  // tells a register's two halves apart
  } else if (const auto predicate = predicate_number(name)) {
    operand.kind = Kind::kPredicate;
    operand.reg = *predicate;
  } else {
    operand.label = token;
  }
  return operand;
}

// Splits at commas and spaces outside brackets. Fails on unbalanced brackets.
std::optional<std::vector<std::string_view>> split_operands(std::string_view text) {
  std::vector<std::string_view> tokens;
  int depth = 0;
  size_t start = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    const char c = i < text.size() ? text[i] : ',';
    if (c == '[' || c == '(' || c == '{') ++depth;
    if ((c == ']' || c == ')' || c == '}') && --depth < 0) return std::nullopt;
    if (depth > 0 || (c != ',' && !is_space(c))) continue;
    if (i > start) tokens.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  if (depth != 0) return std::nullopt;
  return tokens;
}

// Tells named operands such as SR_TID.X, gsb0 or +INF from ordinary words.
bool is_special_name(std::string_view token) {
  consume(token, "+");
  const bool has_mark = std::ranges::any_of(token, [](char c) { return is_digit(c) || c == '_'; });
  return token.starts_with('{') || contains(token, "@") ||
         (std::ranges::all_of(token, is_symbol_char) && (has_mark || std::ranges::none_of(token, is_lower)));
}

// Keeps prose in capitals, such as "NOTE THE LOOP", from passing as an unknown opcode.
bool looks_like_sass(const Instruction& instruction) {
  const bool takes_label = instruction.is({"BRA", "BSSY", "CALL", "JMP", "RET"});
  bool recognised = is_known_opcode(instruction.opcode) || instruction.operands.empty();
  for (const Operand& operand : instruction.operands) {
    if (!operand.is(Kind::kOther)) {
      recognised = true;
    } else if (!takes_label && !is_special_name(operand.label)) {
      return false;
    }
  }
  return recognised;
}

void read_annotation(std::string_view annotation, Instruction& instruction) {
  instruction.marked_spill = contains(annotation, "SpillRefill");
  std::string_view targets = before(after(annotation, "BRANCH_TARGETS "), "\"");
  for (; !targets.empty(); targets = after(targets, ",")) {
    instruction.branch_targets.emplace_back(trim(before(targets, ",")));
  }
}

std::string with_single_spaces(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (!is_space(c)) {
      result += c;
    } else if (!result.ends_with(' ')) {
      result += ' ';
    }
  }
  return result;
}

// Parses "@P0 OPCODE operands", or returns nothing when the text doesn't look like an instruction.
// `framed` says that it stood between an address and a semicolon, so unfamiliar operands are trusted.
std::optional<Instruction> parse_instruction(std::string_view text, bool framed) {
  Instruction instruction;
  read_annotation(after(text, "(*"), instruction);
  // Some listings append scheduling fields: "&wr=0x0 ?trans1".
  text = trim(before(before(before(text, "(*"), " &"), " ?"));
  instruction.text = with_single_spaces(text);

  if (consume(text, "@")) {
    instruction.guard_negated = consume(text, "!");
    const auto guard = predicate_number(first_word(text));
    if (!guard) return std::nullopt;
    instruction.guard = *guard;
    text = trim(text.substr(first_word(text).size()));
  }
  const std::string_view mnemonic = first_word(text);
  const std::string_view opcode = before(mnemonic, ".");
  if (opcode.size() < 2 || !is_upper(opcode[0]) || std::ranges::any_of(opcode, is_lower) ||
      !std::ranges::all_of(mnemonic, is_symbol_char)) {
    return std::nullopt;
  }
  instruction.opcode = opcode;
  instruction.modifiers = mnemonic.substr(opcode.size());

  const auto tokens = split_operands(text.substr(mnemonic.size()));
  if (!tokens) return std::nullopt;
  instruction.operands.reserve(tokens->size());
  for (const std::string_view token : *tokens) instruction.operands.push_back(parse_operand(token));
  if (!framed && !looks_like_sass(instruction)) return std::nullopt;
  return instruction;
}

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
