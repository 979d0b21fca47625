#include "opsmith/operator.h"

#include <cstring>

#include "core/words.h"

namespace opsmith {

using Kind = Parameter::Kind;

Parameter Parameter::optional() const { return defaults_to({}); }

Parameter Parameter::defaults_to(const Value& value) const {
  Parameter changed = *this;
  changed.required = false;
  changed.fallback = value;
  return changed;
}

Parameter Parameter::in_place() const {
  Parameter changed = *this;
  changed.may_be_output = true;
  return changed;
}

Parameter Parameter::or_words(const char* choices) const {
  Parameter changed = *this;
  changed.words = choices;
  return changed;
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
                   Library& library)
    : name_(name), describe_(describe), next_(library.operators) {
  library.operators = this;
  int outputs = 0;
  const auto add = [&](const Parameter& parameter) {
    if (!is_identifier(parameter.name)) defect_ = "a parameter's name is not an identifier";
    if (std::strcmp(parameter.name, "kernel") == 0) defect_ = "the parameter name 'kernel' is reserved";
    if (index_of(parameter.name) >= 0) defect_ = "two parameters have the same name";
    if (parameter.kind == Kind::output && ++outputs > kMaxOutputs) defect_ = "it has more than 4 outputs";
    if (count_ == kMaxParameters) {
      defect_ = "it has more than 16 parameters, outputs included";
    } else {
      parameters_[count_++] = parameter;
    }
  };
  for (const Parameter& parameter : parameters) add(parameter);
  if (outputs == 0) add(output("out"));
  if (!is_identifier(name)) defect_ = "its name is not an identifier";
}

int Operator::index_of(const char* name) const {
  for (int i = 0; i < count_; ++i) {
    if (parameters_[i].name[0] == name[0] && std::strcmp(parameters_[i].name, name) == 0) return i;
  }
  return -1;
}

}  // namespace opsmith
