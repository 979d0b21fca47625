#pragma once

#include <vector>

#include "opsmith/operator.h"
#include "opsmith/tensor.h"

namespace opsmith::tune {

inline constexpr uint8_t kPoison = 0xff;  ///< NaN in every floating type

inline bool is_tensor(const Problem& problem, int index, Parameter::Kind kind) {
  return problem.op().parameter(index).kind == kind && problem.at(index).kind == Value::Kind::tensor;
}

/// Whether the argument is an output or a mutated input, and is present.
inline bool is_written(const Problem& problem, int index) {
  return problem.op().parameter(index).is_written() && problem.at(index).kind == Value::Kind::tensor;
}

/// The terms that go into each output element of a completed problem, by its FLOPs. At least 1.
double depth_of(const Problem& problem);

/// A call of a completed problem, on tensors of its own that have the problem's layouts.
class ScratchCall {
 public:
  /// The tensors are uninitialised, and an input that is an output too is one tensor.
  ScratchCall(const Problem& problem, Stream stream);

  const Call& call() const { return call_; }
  const TensorView& tensor(int index) const { return call_.at(index).tensor; }
  /// The memory that it holds.
  int64_t bytes() const { return bytes_; }

  /// Draws random inputs. Indices and masks are copied from `original` if there is one, since they decide
  /// how long a kernel takes.
  void generate_inputs(const Call* original) const;
  /// Takes the inputs of `source`, and fills the outputs with NaN or -1.
  void reset_from(const ScratchCall& source) const;

 private:
  const Problem& problem_;
  Stream stream_;
  Call call_;
  std::vector<Tensor> owned_;
  int64_t bytes_ = 0;
};

}  // namespace opsmith::tune
