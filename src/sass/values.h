// Value-range analysis bounds each register by a range of integers, or of offsets into the stack frame.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "sass/instruction.h"

namespace opsmith::sass {

struct Value {
  static constexpr std::int64_t kUnbounded = std::int64_t{1} << 31;

  std::int64_t low = -kUnbounded;
  std::int64_t high = kUnbounded;
  /// The value if each unknown term is zero. For an address this is likely the start of its array.
  std::int64_t anchor = 0;
  bool in_frame = false;  ///< Relative to the stack pointer on entry, so the frame has negative offsets.
  bool descends = false;  ///< An unknown term is subtracted, so the anchor isn't an array's start.

  static Value constant(std::int64_t value) { return {value, value, value}; }
  static Value stack_top() { return {0, 0, 0, true}; }

  bool exact() const { return low == high; }
  bool bounded() const { return low > -kUnbounded && high < kUnbounded; }
  bool operator==(const Value&) const = default;
};

Value operator+(const Value& a, const Value& b);
Value operator*(const Value& a, std::int64_t factor);
/// Returns a range that covers both.
Value join(const Value& a, const Value& b);

/// Holds the ranges of the registers about which anything is known.
class Registers {
 public:
  Value get(int reg) const;
  void set(int reg, const Value& value);
  Value read(const Operand& operand) const;
  Value address(const Operand& memory) const;

  void execute(const Instruction& instruction);
  /// Makes this cover `other` too, and says whether it changed. With `widen`, a bound that moves is dropped.
  bool merge(const Registers& other, bool widen);

 private:
  Value result(const Instruction& instruction) const;

  std::vector<std::pair<int, Value>> known_;  // sorted by register
};

}  // namespace opsmith::sass
