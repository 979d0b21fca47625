#include "sass/listing.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

[[noreturn]] void reject(int line_number, std::string_view line) {
  constexpr size_t kLongestQuote = 80;
  std::string quote(line.substr(0, kLongestQuote));
  std::ranges::replace_if(quote, [](char c) { return c < ' ' || c > '~'; }, '?');
  throw std::invalid_argument(
      concat("line ", line_number, " is not SASS: \"", quote, line.size() > kLongestQuote ? "...\"" : "\""));
}

// Recognises rulers, table headings and banners.
bool is_decoration(std::string_view line) {
  static constexpr std::string_view kStarts[] = {"```",
                                                 "~~~",
                                                 "code version",
                                                 "host =",
                                                 "compile_size",
                                                 "identifier =",
                                                 "producer =",
                                                 "compressed",
                                                 "has debug",
                                                 "member ",
                                                 "ptxasOptions",
                                                 "==PROF==",
                                                 "==WARNING==",
                                                 "nvdisasm warning",
                                                 "cuobjdump warning",
                                                 "cuobjdump info",
                                                 "End of assembler dump"};
  return line.find_first_not_of("-=.}| \t") == std::string_view::npos ||
         std::ranges::any_of(kStarts, [&](std::string_view start) { return line.starts_with(start); }) ||
         ((line.starts_with('#') || line.starts_with("Address")) && contains(line, "Source"));
}

// Recognises a symbol, or a demangled signature such as "void scale<float>(float*, int)".
bool is_function_name(std::string_view line) {
  if (line.empty() || is_digit(line[0]) || !is_symbol_char(line[0])) return false;
  return std::ranges::all_of(line, is_symbol_char) ||
         (line.ends_with(')') && contains(line, "(") && !contains(before(line, "("), ","));
}

class Parser {
 public:
  Listing parse(std::string_view text) && {
    for_each_line(text, [&](std::string_view line) {
      ++line_number_;
      read_line(trim(plain_columns(line)));
    });
    start_function("");
    if (listing_.functions.empty() || !saw_known_opcode_) {
      if (first_doubt_.number != 0) reject(first_doubt_.number, first_doubt_.text);
      throw std::invalid_argument(concat("no SASS instruction in ", counted(line_number_, "line")));
    }
    return std::move(listing_);
  }

 private:
  struct Line {
    int number = 0;
    std::string text;
  };

  struct Position {
    int file = -1;
    int line = 0;
    SourceOwner owner = SourceOwner::kUnknown;
  };

  void read_line(std::string_view line) {
    Metadata& metadata = listing_.metadata;
    if (line.starts_with("Fatbin ")) {
      start_function("");
      in_ptx_ = !line.starts_with("Fatbin elf");
      return;
    }
    if (in_ptx_) return metadata.read_ptx(line);
    if (line.starts_with("//")) return read_comment(line);
    // nvdisasm draws register life ranges in a comment on every line.
    line = trim(before(line, " // "));
    // This is the text after a comment that holds an address or an encoding.
    const std::string_view body = line.starts_with("/*") ? trim(after(line, "*/")) : line;
    if (is_decoration(body) || read_heading(line) || metadata.read_resource_usage(line) ||
        metadata.read_compiler_log(line) || read_label(line)) {
      return;
    }
    if (body.starts_with('.')) return read_directive(body);

    auto instruction = read_instruction_line(line);
    // A lone word in capitals may be a kernel's name as well as an unknown opcode.
    const bool may_be_name = between_functions() && is_function_name(line);
    if (instruction && (!may_be_name || is_known_opcode(instruction->opcode) || !function_.symbol.empty())) {
      return add(*std::move(instruction), line);
    }
    if (!may_be_name) reject(line_number_, line);
    start_function(line);
    unconfirmed_name_ = {line_number_, std::string(line)};
  }

  bool read_heading(std::string_view line) {
    if (consume(line, "code for ") || consume(line, "arch = ")) {
      listing_.metadata.set_arch(trim(line));
    } else if (consume(line, "Function :") || consume(line, "Function:") || consume(line, "Kernel Name")) {
      start_function(trim(before(trim(line), "\t")));
    } else if (consume(line, "Dump of assembler code for function ")) {
      start_function(line.substr(0, line.rfind(':')));
    } else {
      return false;
    }
    return true;
  }

  // Removes "label:" from the line, and returns whether nothing else is left.
  bool read_label(std::string_view& line) {
    std::string_view name = take_while(line, is_symbol_char);
    if (line.ends_with("):") && is_function_name(line.substr(0, line.size() - 1))) {
      name = line.substr(0, line.size() - 1);
    }
    const std::string_view rest = line.substr(name.size());
    if (name.empty() || is_digit(name[0]) || !rest.starts_with(':')) return false;
    if (rest.size() > 1 && !read_instruction_line(trim(rest.substr(1)))) return false;
    if (rest.size() > 1 && (!is_space(rest[1]) || parse_unsigned(name, 16))) return false;  // an address
    const bool local = name[0] == '.' || name[0] == '$' || name.starts_with("LBB");
    const bool at_start = function_.code.empty() && function_.symbol.empty();
    if (!local && !in_section_ && (at_start || ends_in_padding())) start_function(name);
    if (name[0] == '$' && contains(name.substr(1), "$")) position_ = {};  // a subroutine may have no lines
    if (!in_data_) function_.labels[std::string(name)] = static_cast<int>(function_.code.size());
    line = trim(rest.substr(1));
    return line.empty();
  }

  void read_directive(std::string_view directive) {
    const std::string_view name = first_word(directive);
    const std::string_view argument = trim(directive.substr(name.size()));
    if (name == ".section") {
      std::string_view section = before(argument, ",");
      listing_.metadata.enter_section(section);
      in_section_ = true;
      in_data_ = !consume(section, ".text.");
      start_function(in_data_ ? "" : section);
    } else if (name == ".target") {
      listing_.metadata.set_arch(before(argument, ","));
    } else if (name == ".headerflags" && listing_.metadata.arch().empty()) {
      const std::string_view number = take_while(after(argument, "EF_CUDA_SM"), is_digit);
      const bool specific = contains(argument, "EF_CUDA_ACCELERATORS");
      if (!number.empty()) listing_.metadata.set_arch(concat("sm_", number, specific ? "a" : ""));
    } else {
      listing_.metadata.read_directive(directive);
    }
  }

  // nvdisasm prints an inlined position as a run of comments, innermost first. The one that is kept is the
  // innermost in the user's files, or failing that in the most telling library.
  void read_comment(std::string_view comment) {
    listing_.metadata.read_comment(comment);
    if (!consume(comment, "//## File \"")) return;
    if (!std::exchange(in_position_, true)) position_ = {};
    read_position(comment);
    if (contains(comment, " inlined at \"")) read_position(after(comment, " inlined at \""));
  }

  // Reads `path", line 12`.
  void read_position(std::string_view text) {
    const std::string path(before(text, "\""));
    const auto [entry, added] = file_numbers_.try_emplace(path, static_cast<int>(file_numbers_.size()));
    if (added) {
      listing_.source_files.push_back(path);
      owners_.push_back(owner_of_source(path));
    }
    const int line = leading_count(after(text, ", line ")).value_or(0);
    const SourceOwner owner = owners_[entry->second];
    if (line != 0 && owner < position_.owner) position_ = {entry->second, line, owner};
  }

  void add(Instruction instruction, std::string_view line) {
    if (instruction.address == 0 && !function_.code.empty()) start_function("");
    if (function_.code.empty()) function_.arch = listing_.metadata.arch();
    saw_known_opcode_ |= is_known_opcode(instruction.opcode);
    if (first_doubt_.number == 0) first_doubt_ = {line_number_, std::string(line)};
    instruction.listing_line = line_number_;
    instruction.source_file = position_.file;
    instruction.source_line = position_.line;
    instruction.source_owner = position_.owner;
    function_.code.push_back(std::move(instruction));
    in_position_ = false;
    unconfirmed_name_ = {};
  }

  void start_function(std::string_view symbol) {
    if (unconfirmed_name_.number != 0) reject(unconfirmed_name_.number, unconfirmed_name_.text);
    if (!function_.code.empty()) listing_.functions.push_back(std::move(function_));
    function_ = {};
    function_.symbol = symbol;
    position_ = {};
  }

  bool ends_in_padding() const { return !function_.code.empty() && function_.code.back().is({"NOP"}); }

  bool between_functions() const {
    if (function_.code.empty()) return true;
    const Instruction& last = function_.code.back();
    return ends_in_padding() || (last.is({"EXIT", "BRA", "RET"}) && !last.predicated());
  }

  Listing listing_;
  Function function_;
  std::unordered_map<std::string, int> file_numbers_;
  std::vector<SourceOwner> owners_;  // of each source file
  Line unconfirmed_name_;            // taken for a kernel's name, until an instruction follows
  Line first_doubt_;                 // the line to report if no opcode is recognised
  int line_number_ = 0;
  Position position_;
  bool in_position_ = false;  // no instruction has followed the last position's comments
  bool saw_known_opcode_ = false;
  bool in_section_ = false;
  bool in_data_ = false;
  bool in_ptx_ = false;
};

}  // namespace

Listing parse_listing(std::string_view text) { return Parser().parse(text); }

}  // namespace opsmith::sass
