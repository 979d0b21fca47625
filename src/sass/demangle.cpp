#include "sass/demangle.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

// The runtime's demangler refuses symbols over 1024 characters, as CUTLASS's are. Their qualified name
// can still be read off the front.
std::string qualified_name(std::string_view symbol) {
  consume(symbol, "_Z");
  const bool nested = consume(symbol, "N");
  std::string name;
  while (name.empty() || nested) {
    const std::string_view digits = take_while(symbol, is_digit);
    const size_t length = parse_unsigned(digits, 10).value_or(0);
    if (length == 0 || length > symbol.size() - digits.size()) break;
    const std::string_view part = symbol.substr(digits.size(), length);
    name.append(name.empty() ? "" : "::")
        .append(part.starts_with("_GLOBAL__N") ? "(anonymous namespace)" : part);
    symbol.remove_prefix(digits.size() + length);
  }
  return name.empty() ? name : name + (symbol.starts_with('I') ? "<...>(...)" : "(...)");
}

}  // namespace

std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z") || !std::ranges::all_of(symbol, is_symbol_char)) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> full(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), &std::free);
  if (full) return full.get();
  const std::string name = qualified_name(symbol);
  return name.empty() ? symbol : name;
}

}  // namespace opsmith::sass
