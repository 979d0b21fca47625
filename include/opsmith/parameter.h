#pragma once

#include "opsmith/view.h"

namespace opsmith {

class Prepared;

struct Scalar {
  double real = 0;
  double imag = 0;
};

/// One argument of a call.
struct Value {
  enum class Kind : uint8_t { none, tensor, prepared, integer, integers, number, word, dtype };

  Kind kind = Kind::none;
  bool is_output_too = false;  ///< in a Problem: this input is the very tensor that the call writes
  DType dtype = DType::float32;
  int64_t integer = 0;  ///< or a word's place among its parameter's words, or a prepared fingerprint
  Scalar number;
  const char* word = nullptr;
  const Prepared* prepared = nullptr;
  Dims integers;
  TensorView tensor;

  // NOLINTBEGIN(google-explicit-constructor): arguments are written as {"name", value}
  Value() {}  // NOLINT(modernize-use-equals-default): as Layout's
  Value(const TensorView& view) : kind(Kind::tensor), tensor(view) {}
  /// A tensor with no memory yet: enough to plan with.
  Value(const Layout& layout) : kind(Kind::tensor) { static_cast<Layout&>(tensor) = layout; }
  Value(const Prepared& structure) : kind(Kind::prepared), prepared(&structure) {}
  Value(int value) : kind(Kind::integer), integer(value) {}
  Value(int64_t value) : kind(Kind::integer), integer(value) {}
  Value(const Dims& values) : kind(Kind::integers), integers(values) {}
  Value(double value) : kind(Kind::number), number{value, 0} {}
  Value(Scalar value) : kind(Kind::number), number(value) {}
  Value(const char* value) : kind(value ? Kind::word : Kind::none), word(value) {}
  Value(DType value) : kind(Kind::dtype), dtype(value) {}
  // NOLINTEND(google-explicit-constructor)
};

/// One entry of an operator's signature. The functions below make them.
struct Parameter {
  enum class Kind : uint8_t {
    input,
    output,
    prepared,
    integer,
    integers,
    flag,
    real,
    scalar,
    choice,
    dtype,
    precision,
  };

  const char* name = "";
  Kind kind = Kind::input;
  bool required = true;
  bool may_be_output = false;
  Value fallback;
  const char* words = "";          ///< the strings that it takes, separated by spaces
  const char* torch_setting = "";  ///< see `precision`

  /// The argument may be left out, and is then absent.
  Parameter optional() const;
  /// The argument may be left out, and then has this value.
  Parameter defaults_to(const Value& value) const;
  /// This input may be the same tensor as an output, so each kernel reads an element before it writes it.
  Parameter in_place() const;
  /// The argument may also be one of these words, as in `integers("padding").or_words("same valid")`.
  Parameter or_words(const char* choices) const;
};

Parameter input(const char* name);
/// An operator that declares no output has one named "out".
Parameter output(const char* name);
Parameter prepared(const char* name);
Parameter integer(const char* name);
/// A list of integers; a single one counts as a list of one.
Parameter integers(const char* name);
Parameter flag(const char* name);
/// A number that is part of the Problem: each value gets its own plan.
Parameter real(const char* name);
/// A real or complex number that is read at each run: the Problem knows only its ScalarClass.
Parameter scalar(const char* name);
/// One of `words`, which are separated by spaces.
Parameter choice(const char* name, const char* words);
/// An optional dtype.
Parameter dtype(const char* name);
/// The optional `precision` argument. Left out, it is "highest", except that PyTorch's float32 tensors
/// follow its `fp32_precision` setting for `torch_setting`: "matmul" or "conv".
Parameter precision(const char* torch_setting = "matmul");

}  // namespace opsmith
