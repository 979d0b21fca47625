#pragma once

#include "opsmith/context.h"
#include "opsmith/parameter.h"

namespace opsmith {

class Operator;

inline constexpr int kMaxParameters = 16;

struct Argument {
  const char* name;
  Value value;
};
using ArgumentList = std::initializer_list<Argument>;

/// What Call and Problem share: one value for each of an operator's parameters, read by name.
class Arguments {
 public:
  const Operator& op() const { return *op_; }
  const Value& at(int index) const { return values_[index]; }

  /// Whether an optional argument was given. False too for a name that the operator doesn't have.
  bool has(const char* name) const;
  int64_t integer(const char* name) const;
  const Dims& integers(const char* name) const;
  bool flag(const char* name) const { return integer(name) != 0; }
  double real(const char* name) const;
  /// The place of the given word among the parameter's words; -1 if the argument is not a word.
  int choice(const char* name) const;
  DType dtype(const char* name, DType fallback) const;
  Precision precision() const;
  /// In a Problem, this is valid only while planning.
  template <class T = Prepared>
  const T& prepared(const char* name) const {
    return static_cast<const T&>(*value(name, Value::Kind::prepared).prepared);
  }

 protected:
  explicit Arguments(const Operator& op) : op_(&op) {}
  const Value& value(const char* name, Value::Kind kind) const;

  const Operator* op_;
  Value values_[kMaxParameters];
};

/// An operator's arguments and outputs, with their memory.
class Call : public Arguments {
 public:
  /// Parameters that aren't named have their defaults.
  explicit Call(const Operator& op, ArgumentList arguments = {});

  /// Throws WrongType or InvalidArgument if the parameter doesn't take such a value.
  void set(int index, const Value& value);

  const TensorView& operator[](const char* name) const { return value(name, Value::Kind::tensor).tensor; }
  Scalar scalar(const char* name) const { return value(name, Value::Kind::number).number; }
};

/// All that a Problem knows of a `scalar` argument.
enum class ScalarClass : uint8_t { zero, one, integer, real, complex };

/// A call without its pointers. Equal problems share a plan.
class Problem : public Arguments {
 public:
  /// Throws if an argument is missing, tensors are on different devices, or a written one overlaps anything.
  /// Outputs that the call lacks stay absent until `complete`.
  explicit Problem(const Call& call, bool deterministic = false);

  /// Has the operator validate the arguments, then checks the outputs that were given and adds the others.
  void complete();

  const Layout& operator[](const char* name) const { return value(name, Value::Kind::tensor).tensor; }
  ScalarClass scalar(const char* name) const;
  /// Whether this `in_place` input is the very tensor that the call writes.
  bool is_output_too(const char* name) const;
  /// Whether the call asks for an output that is `saved_for_backward`.
  bool saves() const;
  /// The limit of the IndexRange that the input at this index declares. The problem must be complete.
  int64_t index_limit(int index) const;

  Device device() const { return device_; }
  const Gpu& gpu() const { return opsmith::gpu(device_); }
  /// Whether the plan must give the same bits on every run.
  bool deterministic() const { return deterministic_; }
  double flops() const { return flops_; }
  /// The least traffic to and from memory.
  double bytes() const { return bytes_; }

  bool operator==(const Problem& other) const;
  uint64_t hash() const;

 private:
  Device device_;
  bool deterministic_;
  double flops_ = 0;
  double bytes_ = 0;
};
/// Writes every field but the device's index, so that a text is good for any GPU of one model.
void write(Text& text, const Problem& problem);

}  // namespace opsmith
