#include "opsmith/text.h"

#include <charconv>
#include <cstring>
#include <string_view>
#include <utility>

namespace opsmith {
namespace {

template <class Number>
void append_number(Text& text, Number value) {
  char digits[32];
  const char* end = std::to_chars(digits, digits + sizeof digits, value).ptr;
  text.append(digits, end - digits);
}

}  // namespace

Text::Text(const Text& other) { append(other.data_, other.size_); }

Text& Text::operator=(const Text& other) {
  Text copy(other);
  std::swap(data_, copy.data_);
  std::swap(size_, copy.size_);
  return *this;
}

Text::~Text() { delete[] data_; }

void Text::append(const char* characters, size_t count) {
  if (count == 0) return;
  char* joined = new char[size_ + count + 1];
  std::memcpy(joined, c_str(), size_);
  std::memcpy(joined + size_, characters, count);
  size_ += count;
  joined[size_] = '\0';
  delete[] std::exchange(data_, joined);
}

bool Text::operator==(const Text& other) const {
  return std::string_view(c_str(), size_) == std::string_view(other.c_str(), other.size_);
}

void Text::add_string(const char* string) { append(string, std::strlen(string)); }
void Text::add_integer(int64_t value) { append_number(*this, value); }
void Text::add_real(double value) { append_number(*this, value); }

}  // namespace opsmith
