#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace opsmith {

/// An owned string. It stands in for std::string, whose header would slow every kernel's build.
class Text {
 public:
  Text() = default;
  /// Joins the parts: strings, numbers, and any type with a `write(Text&, const T&)`.
  template <class... Parts>
  explicit Text(const Parts&... parts) {
    add(parts...);
  }
  Text(const Text& other);
  Text& operator=(const Text& other);
  ~Text();

  template <class... Parts>
  Text& add(const Parts&... parts) {
    (add_part(parts), ...);
    return *this;
  }
  void append(const char* characters, size_t count);

  const char* c_str() const { return data_ ? data_ : ""; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool operator==(const Text& other) const;

 private:
  template <class T>
  void add_part(const T& part) {
    if constexpr (std::is_convertible_v<T, const char*>) {
      add_string(part);
    } else if constexpr (std::is_integral_v<T>) {
      add_integer(static_cast<int64_t>(part));
    } else if constexpr (std::is_floating_point_v<T>) {
      add_real(part);
    } else if constexpr (requires { part.c_str(); }) {
      append(part.c_str(), part.size());
    } else {
      write(*this, part);
    }
  }
  void add_string(const char* string);
  void add_integer(int64_t value);
  void add_real(double value);

  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace opsmith
