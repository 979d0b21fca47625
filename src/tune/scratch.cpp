#include "tune/scratch.h"

#include <algorithm>
#include <cmath>

#include "core/overlap.h"
#include "core/words.h"
#include "measure/memory.h"
#include "opsmith/random.h"

namespace opsmith::tune {
namespace {

using Kind = Parameter::Kind;

/// An integer input that declares nothing about its values is taken for one that holds indices.
bool may_hold_indices(const Parameter& parameter, DType dtype) {
  if (parameter.range.kind != IndexRange::Kind::none) return true;
  return !parameter.packed_bits &&
         (dtype == DType::int32 || dtype == DType::int64 || dtype == DType::boolean);
}

Distribution distribution_for(const Parameter& parameter, DType dtype, double depth) {
  if (may_hold_indices(parameter, dtype)) return Distribution::small_integers(0, 1);
  if (is_integer(dtype)) return Distribution::small_integers(-127, 127);
  // Sums of products are then near 1, where no activation is flat, nothing overflows and a bias shows.
  return Distribution::normal(0, std::pow(depth, -0.25));
}

/// The output that an in-place input is: a Problem says only that there is one, which has the same layout.
int output_replacing(const Problem& problem, int input, const std::vector<int>& taken) {
  const Layout& wanted = problem.at(input).tensor;
  int found = -1;
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    const Layout& out = problem.at(i).tensor;
    const bool fits = is_tensor(problem, i, Kind::output) && out.dtype == wanted.dtype &&
                      out.shape == wanted.shape && out.strides == wanted.strides &&
                      out.alignment == wanted.alignment;
    if (!fits) continue;
    found = i;
    if (std::ranges::count(taken, i) == 0) break;
  }
  return found;
}

}  // namespace

double depth_of(const Problem& problem) {
  double elements = 0;
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    if (is_written(problem, i)) elements += static_cast<double>(problem.at(i).tensor.numel());
  }
  return std::max(problem.flops() / (2 * std::max(elements, 1.0)), 1.0);
}

ScratchCall::ScratchCall(const Problem& problem, Stream stream)
    : problem_(problem), stream_(stream), call_(problem.op()) {
  const int count = problem.op().parameter_count();
  for (int i = 0; i < count; ++i) {
    const Value& value = problem.at(i);
    if (value.kind == Value::Kind::word) {
      // A Problem's word runs on into its parameter's later words.
      const std::string word(split(value.word).front());
      call_.set(i, word.c_str());
    } else if (value.kind == Value::Kind::tensor && !value.is_output_too) {
      call_.set(i, owned_.emplace_back(Tensor::empty(value.tensor, stream)));
      bytes_ += span_of(value.tensor).bytes();
    } else if (value.kind != Value::Kind::none && value.kind != Value::Kind::tensor) {
      call_.set(i, value);
    }
  }
  std::vector<int> replaced;
  for (int i = 0; i < count; ++i) {
    if (!problem.at(i).is_output_too) continue;
    replaced.push_back(output_replacing(problem, i, replaced));
    call_.set(i, tensor(replaced.back()));
  }
}

void ScratchCall::generate_inputs(const Call* original) const {
  for (int i = 0; i < problem_.op().parameter_count(); ++i) {
    if (!is_tensor(problem_, i, Kind::input)) continue;
    const Parameter& parameter = problem_.op().parameter(i);
    const TensorView span = measure::whole_span(tensor(i), tensor(i).dtype);
    if (original && may_hold_indices(parameter, span.dtype)) {
      copy_span(original->at(i).tensor, tensor(i), stream_);
    } else if (parameter.packed_bits) {
      fill(measure::whole_span(span, DType::uint8), Distribution::small_integers(0, 255), i, stream_);
    } else {
      fill(span, distribution_for(parameter, span.dtype, depth_of(problem_)), i, stream_);
      if (parameter.range.kind != IndexRange::Kind::none)
        fill_indices(tensor(i), parameter.range.kind, problem_.index_limit(i), i, stream_);
    }
  }
}

void ScratchCall::reset_from(const ScratchCall& source) const {
  const int count = problem_.op().parameter_count();
  for (int i = 0; i < count; ++i) {
    if (is_tensor(problem_, i, Kind::output)) measure::set_bytes(tensor(i), kPoison, stream_);
  }
  for (int i = 0; i < count; ++i) {
    if (is_tensor(problem_, i, Kind::input)) copy_span(source.tensor(i), tensor(i), stream_);
  }
}

}  // namespace opsmith::tune
