#include "tune/likeness.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "core/problem_fields.h"
#include "opsmith/operator.h"
#include "opsmith/prepared.h"
#include "tune/entry.h"

namespace opsmith::tune {
namespace {

constexpr size_t kKindLength = 17;  // with the slash
constexpr size_t kSizeLength = 3;
constexpr size_t kMostSizes = 72;  // They must fit in a file's name.
constexpr int kFarthest = 10;      // This allows a factor of 1.5, however the two sizes were rounded.

/// Kernels differ in the order of dimensions that they take, and in how many bytes they can load at once.
void add_kind(Text& kind, const Layout& layout) {
  std::vector<int> order;
  int64_t alignment = layout.alignment;
  for (int i = 0; i < layout.rank(); ++i) {
    if (layout.shape[i] == 1 || layout.strides[i] == 0) continue;
    order.push_back(i);
    if (layout.strides[i] != 1) alignment = std::gcd(alignment, layout.strides[i] * size_of(layout.dtype));
  }
  std::ranges::stable_sort(order, {}, [&](int i) { return layout.strides[i]; });
  const bool has_unit_stride = !order.empty() && layout.strides[order.front()] == 1;
  kind.add(layout.dtype, " ", layout.rank(), has_unit_stride ? " dense " : " strided ", alignment);
  for (const int i : order) kind.add(" ", i);
}

bool is_a_shape(const Problem& problem, const Dims& integers) {
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    if (problem.at(i).kind == Value::Kind::tensor && problem.at(i).tensor.shape == integers) return true;
  }
  return false;
}

int size_at(std::string_view likeness, size_t place) {
  int steps = 0;
  const std::string_view digits = likeness.substr(place, kSizeLength);
  std::from_chars(digits.begin(), digits.end(), steps, 16);
  return steps;
}

}  // namespace

std::string likeness_of(const Problem& problem, const std::string& device) {
  const Operator& op = problem.op();
  Text kind(op.name(), " ", device, problem.deterministic() ? " deterministic" : "");
  std::vector<double> sizes{problem.flops(), problem.bytes()};
  for (int i = 0; i < op.parameter_count(); ++i) {
    const Value& value = problem.at(i);
    kind.add(", ");
    if (value.kind == Value::Kind::tensor) {
      add_kind(kind.add(value.is_output_too ? "in place " : ""), value.tensor);
      sizes.insert(sizes.end(), value.tensor.shape.begin(), value.tensor.shape.end());
    } else if (value.kind == Value::Kind::prepared) {
      const Dims statistics = value.prepared->statistics();
      if (statistics.size() == 0) kind.add(value.integer);
      sizes.insert(sizes.end(), statistics.begin(), statistics.end());
    } else if (value.kind != Value::Kind::integers || !is_a_shape(problem, value.integers)) {
      write_argument(kind, problem, i);
    }
  }
  if (sizes.size() > kMostSizes) return {};
  std::string text = digest(kind.c_str()) + "/";
  for (const double size : sizes) {
    char digits[16];
    const double steps = std::min(16 * std::log2(std::max(size, 1.0)), 4095.0);
    std::snprintf(digits, sizeof digits, "%03x", static_cast<unsigned>(std::lround(steps)));
    text += digits;
  }
  return text;
}

bool is_likeness(std::string_view text) {
  constexpr const char* kDigits = "0123456789abcdef";
  return text.find_first_not_of(kDigits) == kKindLength - 1 && text[kKindLength - 1] == '/' &&
         text.find_first_not_of(kDigits, kKindLength) == text.npos &&
         text.size() <= kKindLength + kMostSizes * kSizeLength;
}

std::optional<int> distance_between(std::string_view first, std::string_view second) {
  if (first.size() != second.size() || first.substr(0, kKindLength) != second.substr(0, kKindLength))
    return std::nullopt;
  int total = 0;
  for (size_t place = kKindLength; place < first.size(); place += kSizeLength) {
    const int steps = std::abs(size_at(first, place) - size_at(second, place));
    if (steps > kFarthest) return std::nullopt;
    total += steps;
  }
  return total;
}

}  // namespace opsmith::tune
