#include "core/words.h"
#include "opsmith/operator.h"

namespace opsmith {
namespace {

using Kind = Value::Kind;

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"absent",     "a tensor", "a prepared argument",
                                    "an integer", "integers", "a number",
                                    "a string",   "a dtype",  "wanted"};
  return kNames[static_cast<int>(kind)];
}

Kind kind_taken_by(const Parameter& parameter) {
  switch (parameter.kind) {
    case Parameter::Kind::input:
    case Parameter::Kind::output:
      return Kind::tensor;
    case Parameter::Kind::prepared:
      return Kind::prepared;
    case Parameter::Kind::integer:
    case Parameter::Kind::flag:
      return Kind::integer;
    case Parameter::Kind::integers:
      return Kind::integers;
    case Parameter::Kind::real:
    case Parameter::Kind::scalar:
      return Kind::number;
    case Parameter::Kind::dtype:
      return Kind::dtype;
    case Parameter::Kind::choice:
    case Parameter::Kind::precision:
      break;
  }
  return Kind::word;
}

/// The word as its parameter spells it, so that the value doesn't depend on the caller's string.
Value known_word(const Operator& op, const Parameter& parameter, const char* given) {
  const std::string_view wanted = given;
  std::string_view rest = parameter.words;
  for (int place = 0; !rest.empty(); ++place) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word == wanted) {
      Value value(
          word.data());  // NOLINT(bugprone-suspicious-stringview-data-usage): it ends at the next space
      value.integer = place;
      return value;
    }
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  throw InvalidArgument(op.name(), ": ", parameter.name, " is '", given, "', which is not one of ",
                        join(split(parameter.words)));
}

}  // namespace

const Value& Arguments::value(const char* name, Kind kind) const {
  const int index = op_->index_of(name);
  if (index >= 0 && values_[index].kind == kind) return values_[index];
  expect<Error>(index >= 0, op_->name(), " has no parameter named '", name, "'");
  throw Error(op_->name(), ": ", name, " was read as ", name_of(kind), ", but it is ",
              name_of(values_[index].kind));
}

bool Arguments::has(const char* name) const {
  const int index = op_->index_of(name);
  return index >= 0 && values_[index].kind != Kind::none;
}

int64_t Arguments::integer(const char* name) const { return value(name, Kind::integer).integer; }

const Dims& Arguments::integers(const char* name) const { return value(name, Kind::integers).integers; }

double Arguments::real(const char* name) const {
  const double number = value(name, Kind::number).number.real;
  // A Problem holds only a stand-in for a scalar, which must not pass for the caller's value.
  expect<Error>(op_->parameter(op_->index_of(name)).kind == Parameter::Kind::real, op_->name(), ": ", name,
                " is declared with scalar(), so read it with call.scalar()");
  return number;
}

int Arguments::choice(const char* name) const {
  const int index = op_->index_of(name);
  expect<Error>(index >= 0, op_->name(), " has no parameter named '", name, "'");
  return values_[index].kind == Kind::word ? static_cast<int>(values_[index].integer) : -1;
}

DType Arguments::dtype(const char* name, DType fallback) const {
  return has(name) ? value(name, Kind::dtype).dtype : fallback;
}

Precision Arguments::precision() const {
  return has("precision") ? static_cast<Precision>(choice("precision")) : Precision::highest;
}

Call::Call(const Operator& op, ArgumentList arguments) : Arguments(op) {
  for (int i = 0; i < op.parameter_count(); ++i) {
    if (op.parameter(i).fallback.kind != Kind::none) set(i, op.parameter(i).fallback);
  }
  for (const Argument& argument : arguments) {
    const int index = op.index_of(argument.name);
    expect<WrongType>(index >= 0, op.name(), " has no parameter named '", argument.name, "'");
    if (argument.value.kind != Kind::none) set(index, argument.value);
  }
}

void Call::set(int index, const Value& value) {
  const Parameter& parameter = op_->parameter(index);
  const Kind wanted = kind_taken_by(parameter);
  if (value.kind == Kind::word && *parameter.words) {
    values_[index] = known_word(*op_, parameter, value.word);
  } else if (value.kind == Kind::wanted && parameter.is_saved) {
    values_[index] = value;
  } else if (value.kind == Kind::integer && wanted == Kind::integers) {
    values_[index] = Dims{value.integer};
  } else if (value.kind == Kind::integer && wanted == Kind::number) {
    constexpr int64_t kExact = int64_t{1} << 53;
    expect(value.integer >= -kExact && value.integer <= kExact, op_->name(), ": ", parameter.name, " is ",
           value.integer, ", but must be within 2^53 to be held exactly");
    values_[index] = static_cast<double>(value.integer);
  } else {
    expect<WrongType>(value.kind == wanted, op_->name(), ": ", parameter.name, " must be ", name_of(wanted),
                      ", not ", name_of(value.kind));
    expect<WrongType>(parameter.kind != Parameter::Kind::real || value.number.imag == 0, op_->name(), ": ",
                      parameter.name, " must be real, but has imaginary part ", value.number.imag);
    values_[index] = value;
  }
}

}  // namespace opsmith
