#include "sass/metadata.h"

#include <algorithm>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr std::int64_t kMostThreads = 1024;

// Reads the 32 of "... 32 registers".
std::optional<int> count_before(std::string_view line, std::string_view unit) {
  if (!contains(line, unit)) return std::nullopt;
  const std::string_view head = before(line, unit);
  return leading_count(head.substr(head.rfind(' ') + 1));
}

std::string_view quoted_function(std::string_view line) { return before(after(line, "function '"), "'"); }

}  // namespace

void Metadata::enter_section(std::string_view name) {
  section_ = name;
  attribute_.clear();
  if (consume(name, ".nv.info.") || consume(name, ".nv.shared.") || consume(name, ".text.")) symbol_ = name;
  // A whole cubin's listing has a shared section for each function that needs one.
  if (section_.starts_with(".nv.info."))
    current().shared_section_bytes = current().shared_section_bytes.value_or(0);
}

void Metadata::read_comment(std::string_view comment) {
  if (!contains(comment, "nvinfo : ")) return;
  attribute_ = trim(after(comment, "nvinfo : "));
}

void Metadata::read_directive(std::string_view directive) {
  if (consume(directive, ".word")) {
    read_attribute_word(trim(directive));
  } else if (section_.starts_with(".nv.shared.") && consume(directive, ".zero")) {
    const std::int64_t sum =
        current().shared_section_bytes.value_or(0) + std::int64_t{leading_count(directive).value_or(0)};
    current().shared_section_bytes = static_cast<int>(std::min<std::int64_t>(sum, 1 << 30));
  } else if (section_.starts_with(".nv_debug_ptx_txt") && consume(directive, ".byte")) {
    read_embedded_ptx(directive);
  } else if (const auto registers = leading_count(after(directive, "SHI_REGISTERS="))) {
    current().registers = registers;
  }
}

void Metadata::read_attribute_word(std::string_view word) {
  if (consume(word, "index@(")) {
    if (section_ == ".nv.info") symbol_ = before(word, ")");
    return;
  }
  const auto value = leading_count(word);
  if (!value) return;
  if (attribute_ == "EIATTR_REGCOUNT") {
    current().registers = value;
  } else if (attribute_ == "EIATTR_FRAME_SIZE" || attribute_ == "EIATTR_MIN_STACK_SIZE") {
    current().stack_bytes = std::max(current().stack_bytes.value_or(0), *value);
  } else if (attribute_ == "EIATTR_MAX_THREADS" || attribute_ == "EIATTR_REQNTID") {
    const std::int64_t product = std::int64_t{current().block_threads.value_or(1)} * *value;  // x, y, z
    current().block_threads = static_cast<int>(std::clamp<std::int64_t>(product, 1, kMostThreads));
  }
}

// With -lineinfo a cubin carries its PTX, a zero byte after each line.
void Metadata::read_embedded_ptx(std::string_view bytes) {
  for (; !bytes.empty(); bytes = after(bytes, ",")) {
    if (const int byte = leading_count(before(bytes, ",")).value_or(0); byte != 0) {
      ptx_line_ += static_cast<char>(byte);
    } else {
      read_ptx(ptx_line_);
      ptx_line_.clear();
    }
  }
}

void Metadata::read_ptx(std::string_view line) {
  line = before(line, "//");
  if (contains(line, ".entry ")) {
    ptx_entry_ = take_while(trim(after(line, ".entry ")), is_symbol_char);
    has_ptx_ = true;
  } else if (contains(line, ".func ")) {
    ptx_entry_.clear();
  }
  if (contains(line, "setmaxnreg.")) any_arch_[ptx_entry_].ptx_sets_registers = true;
}

bool Metadata::read_resource_usage(std::string_view line) {
  if (line.starts_with("Function ") && line.ends_with(':')) {
    line.remove_suffix(1);
    symbol_ = trim(after(line, "Function "));
    return true;
  }
  if (line.starts_with("REG:")) {
    current().registers = leading_count(after(line, "REG:"));
    current().stack_bytes = leading_count(after(line, "STACK:"));
    current().shared_section_bytes = leading_count(after(line, "SHARED:"));
    return true;
  }
  return line == "Resource usage:" || line == "Common:" || line.starts_with("GLOBAL:");
}

bool Metadata::read_compiler_log(std::string_view line) {
  if (!line.starts_with("ptxas ") && !contains(line, " bytes stack frame, ")) return false;
  if (contains(line, "Compiling entry function")) {
    symbol_ = quoted_function(line);
    arch_ = before(after(line, "' for '"), "'");
  } else if (const auto registers = count_before(line, " registers"); registers && contains(line, "Used ")) {
    current().registers = registers;
    current().shared_bytes = count_before(line, " bytes smem").value_or(0);
  } else if (contains(line, "instructions are serialized") || contains(line, "warpgroup.wait is injected")) {
    std::string_view remark = contains(line, "Loss: ") ? after(line, "Loss: ") : after(line, ") ");
    remark = before(before(remark, " in the function '"), " in function '");
    any_arch_[std::string(quoted_function(line))].wgmma_remark = remark;
  }
  return true;
}

FunctionFacts Metadata::facts(const std::string& arch, const std::string& symbol) const {
  FunctionFacts facts;
  // For a lone cubin, cuobjdump prints the resources before it names the architecture.
  for (const std::string& heading : {std::string(), arch}) {
    if (const auto found = by_arch_.find({heading, symbol}); found != by_arch_.end()) facts = found->second;
  }
  if (const auto found = any_arch_.find(symbol); found != any_arch_.end()) {
    facts.ptx_sets_registers = found->second.ptx_sets_registers;
    facts.wgmma_remark = found->second.wgmma_remark;
  }
  return facts;
}

}  // namespace opsmith::sass
