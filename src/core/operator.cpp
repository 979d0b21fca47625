#include "opsmith/operator.h"

#include <algorithm>
#include <cstring>

#include "core/words.h"

namespace opsmith {

namespace {

using Kind = Parameter::Kind;

template <class T>
Parameter with(Parameter parameter, T Parameter::* field, const std::type_identity_t<T>& value) {
  parameter.*field = value;
  return parameter;
}

}  // namespace

Parameter Parameter::optional() const { return defaults_to({}); }
Parameter Parameter::in_place() const { return with(*this, &Parameter::may_be_output, true); }
Parameter Parameter::or_words(const char* choices) const { return with(*this, &Parameter::words, choices); }
Parameter Parameter::as(Role meaning) const { return with(*this, &Parameter::role, meaning); }
Parameter Parameter::mutated() const { return with(keeps_dtype(), &Parameter::is_mutated, true); }
Parameter Parameter::saved_for_backward() const { return with(*this, &Parameter::is_saved, true); }
Parameter Parameter::no_gradient() const { return with(*this, &Parameter::has_gradient, false); }
Parameter Parameter::batched() const { return with(*this, &Parameter::is_batched, true); }
Parameter Parameter::keeps_dtype() const { return with(*this, &Parameter::follows_autocast, false); }
Parameter Parameter::packed(int bits) const { return with(*this, &Parameter::packed_bits, bits); }

Parameter Parameter::defaults_to(const Value& value) const {
  return with(with(*this, &Parameter::required, false), &Parameter::fallback, value);
}
Parameter Parameter::indices_into(const char* limit, int axis) const {
  return with(*this, &Parameter::range, {IndexRange::Kind::indices, limit, axis});
}
Parameter Parameter::unique_indices_into(const char* limit, int axis) const {
  return with(*this, &Parameter::range, {IndexRange::Kind::unique_indices, limit, axis});
}
Parameter Parameter::offsets_into(const char* limit, int axis) const {
  return with(*this, &Parameter::range, {IndexRange::Kind::offsets, limit, axis});
}
Parameter Parameter::lengths_of(const char* limit, int axis) const {
  return with(*this, &Parameter::range, {IndexRange::Kind::lengths, limit, axis});
}

Parameter input(const char* name) { return {.name = name, .kind = Kind::input}; }
Parameter output(const char* name) { return {.name = name, .kind = Kind::output, .required = false}; }
Parameter prepared(const char* name) { return {.name = name, .kind = Kind::prepared}; }
Parameter integer(const char* name) { return {.name = name, .kind = Kind::integer}; }
Parameter integers(const char* name) { return {.name = name, .kind = Kind::integers}; }
Parameter flag(const char* name) { return {.name = name, .kind = Kind::flag}; }
Parameter real(const char* name) { return {.name = name, .kind = Kind::real}; }
Parameter scalar(const char* name) { return {.name = name, .kind = Kind::scalar}; }
Parameter dtype(const char* name) { return {.name = name, .kind = Kind::dtype, .required = false}; }

Parameter choice(const char* name, const char* words) {
  return {.name = name, .kind = Kind::choice, .words = words};
}

Parameter precision(const char* torch_setting) {
  Parameter parameter{.name = "precision", .kind = Kind::precision, .words = "highest tf32 fp16"};
  parameter.torch_setting = torch_setting;
  return parameter.defaults_to("highest");
}

Operator::Operator(const char* name, std::initializer_list<Parameter> parameters, Describe describe,
                   const OperatorInfo& info, Library& library, const char* file)
    : name_(name), describe_(describe), info_(info), file_(file), next_(library.operators) {
  library.operators = this;
  int outputs = 0;
  const auto add = [&](const Parameter& parameter) {
    if (parameter.kind == Kind::output && ++outputs > kMaxOutputs) defect_ = "it has more than 4 outputs";
    if (count_ == kMaxParameters) {
      defect_ = "it has more than 16 parameters, outputs included";
    } else {
      parameters_[count_++] = parameter;
    }
  };
  for (const Parameter& parameter : parameters) add(parameter);
  const auto is_result = [](const Parameter& parameter) {
    return parameter.is_written() && !parameter.is_saved;
  };
  if (std::ranges::none_of(parameters, is_result)) {
    if (outputs > 0) defect_ = "it has only saved outputs: declare output(\"out\") before them";
    add(output("out"));
  }
  for (int i = 0; i < count_ && !defect_; ++i) defect_ = defect_of(parameters_[i]);
  if (!is_identifier(name)) defect_ = "its name is not an identifier";
}

const char* Operator::defect_of(const Parameter& parameter) const {
  if (!is_identifier(parameter.name)) return "a parameter's name is not an identifier";
  if (std::strcmp(parameter.name, "kernel") == 0) return "the parameter name 'kernel' is reserved";
  if (&parameters_[index_of(parameter.name)] != &parameter) return "two parameters have the same name";
  if (parameter.role != Role::none && argument_for(parameter.role) != parameter.name)
    return "two parameters have the same role";
  const bool has_range = parameter.range.kind != IndexRange::Kind::none;
  if (parameter.kind != Kind::input &&
      (parameter.is_mutated || parameter.is_batched || parameter.packed_bits || has_range))
    return "only an input can be mutated, batched, packed or given an index range";
  if (parameter.kind != Kind::output && (parameter.is_saved || !parameter.has_gradient))
    return "only an output can be saved_for_backward or have no_gradient";
  if (parameter.is_mutated && parameter.may_be_output) return "an input can't be both mutated and in_place";
  if (!has_range) return nullptr;
  const int limit = index_of(parameter.range.limit);
  const Kind kind = limit < 0 ? Kind::flag : parameters_[limit].kind;
  return kind == Kind::input || kind == Kind::output || kind == Kind::integer
             ? nullptr
             : "an index range names neither a tensor nor an integer parameter";
}

const char* Operator::argument_for(Role role) const {
  const auto* found = std::ranges::find(parameters_, parameters_ + count_, role, &Parameter::role);
  return found == parameters_ + count_ ? "" : found->name;
}

int Operator::index_of(const char* name) const {
  for (int i = 0; i < count_; ++i) {
    if (parameters_[i].name[0] == name[0] && std::strcmp(parameters_[i].name, name) == 0) return i;
  }
  return -1;
}

}  // namespace opsmith
