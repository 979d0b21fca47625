#include "sass/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

namespace opsmith::sass {
namespace {

using Kind = Operand::Kind;
constexpr std::int64_t kUnbounded = Value::kUnbounded;

// A range that leaves 32 bits may have wrapped, so that side is no longer known.
Value normalised(Value value) {
  if (value.low >= kUnbounded || value.high <= -kUnbounded) {
    value.low = -kUnbounded;
    value.high = kUnbounded;
  }
  value.low = std::max(value.low, -kUnbounded);
  value.high = std::min(value.high, kUnbounded);
  value.anchor = value.low > -kUnbounded ? value.low : std::clamp(value.anchor, -kUnbounded, kUnbounded);
  return value;
}

std::optional<std::int64_t> integer(const Value& value) {
  return value.exact() && !value.in_frame ? std::optional(value.low) : std::nullopt;
}

Value shifted_left(const Value& value, const Value& count) {
  const auto bits = integer(count);
  return bits && *bits >= 0 && *bits < 31 ? value * (std::int64_t{1} << *bits) : Value();
}

Value shifted_right(const Value& value, const Value& count, bool is_signed) {
  const auto bits = integer(count);
  if (!bits || *bits < 1 || *bits > 31 || value.in_frame) return {};
  if (value.bounded() && value.low >= 0) return normalised({value.low >> *bits, value.high >> *bits});
  return is_signed ? Value() : normalised({0, std::int64_t{0xffffffff} >> *bits});
}

Value product(const Value& a, const Value& b) {
  if (const auto factor = integer(b)) return a * *factor;
  if (const auto factor = integer(a)) return b * *factor;
  return {};
}

Value masked(const Value& value, const Value& mask) {
  const auto bits = integer(mask);
  if (!bits) return {};
  // Aligning the stack pointer moves the whole frame, which changes nothing within it.
  if (value.in_frame) return *bits < 0 ? value : Value();
  if (value.exact()) return Value::constant(value.low & *bits);
  return *bits >= 0 ? Value{0, value.low >= 0 ? std::min(value.high, *bits) : *bits} : Value();
}

// LOP3's truth table, over inputs a = 0xf0, b = 0xcc and c = 0xaa.
Value logic(const Value& a, const Value& b, const Value& table) {
  constexpr int kAnd = 0xc0;
  constexpr int kOr = 0xfc;
  if (integer(table) == kAnd) return integer(b) ? masked(a, b) : masked(b, a);
  if (integer(table) != kOr) return {};
  // Compilers write an addition as OR when no bits overlap, as in an aligned address plus an index.
  Value sum = a + b;
  if (a.in_frame || b.in_frame) return sum;
  if (a.low < 0 || b.low < 0) return {};
  sum.low = std::max(a.low, b.low);
  return normalised(sum);
}

std::optional<std::int64_t> half_bits(const Operand& operand) {
  if (!operand.is(Kind::kFloat) && !operand.is(Kind::kInteger)) return std::nullopt;
  const double number =
      operand.is(Kind::kFloat) ? std::bit_cast<double>(operand.value) : static_cast<double>(operand.value);
  const double magnitude = std::abs(number);
  if (!std::isfinite(number) || magnitude > 65504) return std::nullopt;
  const int exponent = magnitude < 0x1p-14 ? -14 : std::ilogb(magnitude);
  const std::int64_t bits =
      std::int64_t{exponent + 14} * 1024 + std::llround(std::ldexp(magnitude, 10 - exponent));
  return std::signbit(number) ? bits | 0x8000 : bits;
}

// ptxas loads small integers through the idle half-precision unit: HFMA2 R0, -RZ, RZ, high, low.
Value packed_halves(const std::vector<const Operand*>& sources) {
  if (sources.size() != 4 || !sources[0]->is(Kind::kInteger) || !sources[1]->is(Kind::kInteger)) return {};
  const auto high = half_bits(*sources[2]);
  const auto low = half_bits(*sources[3]);
  return high && low ? normalised(Value::constant(static_cast<std::int32_t>(*high << 16 | *low))) : Value();
}

}  // namespace

Value operator+(const Value& a, const Value& b) {
  return normalised({a.low == -kUnbounded || b.low == -kUnbounded ? -kUnbounded : a.low + b.low,
                     a.high == kUnbounded || b.high == kUnbounded ? kUnbounded : a.high + b.high,
                     a.anchor + b.anchor, a.in_frame || b.in_frame, a.descends || b.descends});
}

Value operator*(const Value& a, std::int64_t factor) {
  if (factor == 1) return a;
  if (a.in_frame) return {};
  const std::int64_t first = a.low * factor;
  const std::int64_t last = a.high * factor;
  return normalised({std::min(first, last), std::max(first, last), a.anchor * factor, false,
                     a.descends || (factor < 0 && !a.bounded())});
}

Value join(const Value& a, const Value& b) {
  if (a.in_frame != b.in_frame) {
    const Value& address = a.in_frame ? a : b;
    return {-kUnbounded, kUnbounded, address.anchor, true, address.descends};
  }
  return normalised({std::min(a.low, b.low), std::max(a.high, b.high), std::min(a.anchor, b.anchor),
                     a.in_frame, a.descends || b.descends});
}

Value Registers::get(int reg) const {
  const auto found = std::ranges::lower_bound(known_, reg, {}, &std::pair<int, Value>::first);
  return found != known_.end() && found->first == reg ? found->second : Value();
}

void Registers::set(int reg, const Value& value) {
  const auto found = std::ranges::lower_bound(known_, reg, {}, &std::pair<int, Value>::first);
  const bool present = found != known_.end() && found->first == reg;
  if (value == Value()) {
    if (present) known_.erase(found);
  } else if (present) {
    found->second = value;
  } else {
    known_.emplace(found, reg, value);
  }
}

Value Registers::read(const Operand& operand) const {
  if (operand.modified) return {};
  if (operand.is(Kind::kInteger))
    return normalised(Value::constant(static_cast<std::int32_t>(operand.value)));
  if (!operand.is(Kind::kRegister)) return {};
  return get(operand.reg) * (operand.negated ? -1 : 1);
}

Value Registers::address(const Operand& memory) const {
  Value sum = normalised(Value::constant(memory.value));
  if (memory.reg != kNoRegister) sum = sum + get(memory.reg) * memory.scale;
  if (memory.uniform != kNoRegister) sum = sum + get(memory.uniform);
  return sum;
}

Value Registers::result(const Instruction& instruction) const {
  const auto sources = instruction.sources();
  const auto in = [&](size_t i) { return i < sources.size() ? read(*sources[i]) : Value(); };
  if (instruction.written().first == kStackPointer && !sources.empty() &&
      sources.back()->is(Kind::kConstant) && (sources.size() == 1 || instruction.has("MOV"))) {
    return Value::stack_top();
  }
  const bool high_word = instruction.has("HI") || instruction.has("X");
  if (instruction.is({"MOV", "UMOV", "MOV32I", "R2UR", "CS2R"})) return in(0);
  if (instruction.is({"HFMA2"})) return packed_halves(sources);
  if (instruction.is({"LOP3", "ULOP3"})) return logic(in(0), in(1), in(3));
  if (instruction.is({"SEL", "USEL"})) return join(in(0), in(1));
  if (instruction.is({"SHF", "USHF"})) {
    if (instruction.has("L") && !high_word) return shifted_left(in(0), in(1));
    return instruction.has("R") && high_word ? shifted_right(in(2), in(1), !instruction.has("U32")) : Value();
  }
  if (high_word) return {};
  if (instruction.is({"IADD3", "UIADD3"})) return in(0) + in(1) + in(2);
  if (instruction.is({"VIADD", "IADD", "IADD32I"})) return in(0) + in(1);
  if (instruction.is({"IMAD", "UIMAD"})) return product(in(0), in(1)) + in(2);
  if (instruction.is({"LEA", "ULEA"})) return shifted_left(in(0), in(2)) + in(1);
  return {};
}

void Registers::execute(const Instruction& instruction) {
  const RegisterRange written = instruction.written();
  if (written.count == 0 || instruction.never_runs()) return;
  Value value = result(instruction);
  // Whatever else is computed from an address may still point into the frame.
  const bool from_frame = std::ranges::any_of(instruction.sources(), [&](const Operand* source) {
    return source->is(Kind::kRegister) && get(source->reg).in_frame;
  });
  if (from_frame && !value.in_frame) value = {-kUnbounded, kUnbounded, 0, true, true};
  for (int reg = written.first; reg < written.first + written.count; ++reg) {
    const Value part = reg == written.first || instruction.is({"CS2R"}) ? value : Value();
    set(reg, instruction.predicated() ? join(get(reg), part) : part);
  }
}

bool Registers::merge(const Registers& other, bool widen) {
  Registers merged;
  const auto add = [&](int reg) {
    const Value old = get(reg);
    Value value = join(old, other.get(reg));
    if (widen && value.in_frame == old.in_frame) {
      if (value.anchor < old.anchor) value.descends = true;
      if (value.low < old.low) value.low = -kUnbounded;
      if (value.high > old.high) value.high = kUnbounded;
      value.anchor = old.anchor;
    }
    merged.set(reg, value);
  };
  for (const auto& entry : known_) add(entry.first);
  for (const auto& entry : other.known_) add(entry.first);
  const bool changed = merged.known_ != known_;
  known_ = std::move(merged.known_);
  return changed;
}

}  // namespace opsmith::sass
