#pragma once

#include "opsmith/error.h"
#include "opsmith/library.h"
#include "opsmith/problem.h"

namespace opsmith {

inline constexpr int kMaxOutputs = 4;

/// What an operator says of a valid problem.
struct Result {
  Layout outputs[kMaxOutputs];  ///< in the order declared, with the strides that a new tensor gets
  double flops = 0;
  double bytes = 0;  ///< left at 0, every tensor counts once
};

/// What PyTorch's autocast does with an operator's floating-point inputs.
enum class Autocast : uint8_t {
  lower,    ///< casts them to the low precision if a kernel accepts that, as it does for `torch.matmul`
  float32,  ///< casts them to float32, as it does for `torch.softmax`
  none,     ///< leaves them as they are
};

struct OperatorInfo {
  Autocast autocast = Autocast::lower;
  const void* state = nullptr;  ///< lets one `describe` or one kernel serve several operators
};

/// A signature and its meaning. Define one at namespace scope, and it is registered.
class Operator {
 public:
  /// Validates the arguments with `expect`, and describes the outputs.
  using Describe = Result (*)(const Problem&);

  Operator(const char* name, std::initializer_list<Parameter> parameters, Describe describe,
           const OperatorInfo& info = {}, Library& library = this_library(),
           const char* file = __builtin_FILE());
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;

  const char* name() const { return name_; }
  int parameter_count() const { return count_; }
  const Parameter& parameter(int index) const { return parameters_[index]; }
  /// -1 if there is no such parameter.
  int index_of(const char* name) const;
  /// The name of the parameter that has this role, or "" if none has.
  const char* argument_for(Role role) const;
  const OperatorInfo& info() const { return info_; }
  template <class T>
  const T& state() const {
    return *static_cast<const T*>(info_.state);
  }
  const char* file() const { return file_; }
  Result describe(const Problem& problem) const { return describe_(problem); }

  /// What is wrong with the declaration, if anything. The registry reports it: a constructor that runs
  /// while a library loads can't throw.
  const char* defect() const { return defect_; }
  const Operator* next_in_library() const { return next_; }

 private:
  const char* defect_of(const Parameter& parameter) const;

  const char* name_;
  Describe describe_;
  OperatorInfo info_;
  const char* file_;
  Parameter parameters_[kMaxParameters];
  int count_ = 0;
  const char* defect_ = nullptr;
  const Operator* next_;
};

}  // namespace opsmith
