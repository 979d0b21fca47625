// The rule by which one element is right or wrong.
#include <cmath>

#include "check/passes.h"
#include "check/reduce.cuh"
#include "opsmith/element.h"

namespace opsmith::check {
namespace {

using std::isfinite, std::isnan;

/// A real or complex number, as PyTorch classifies it.
struct Number {
  double real;
  double imag = 0;

  OPSMITH_HOST_DEVICE double size() const { return imag == 0 ? fabs(real) : hypot(real, imag); }
  OPSMITH_HOST_DEVICE bool finite() const { return isfinite(real) && isfinite(imag); }
  OPSMITH_HOST_DEVICE bool nan() const { return isnan(real) || isnan(imag); }
  OPSMITH_HOST_DEVICE bool whole() const { return real == rint(real) && imag == rint(imag); }
  OPSMITH_HOST_DEVICE bool same(Number other) const {
    return (real == other.real && imag == other.imag) || (nan() && other.nan());
  }
  OPSMITH_HOST_DEVICE double distance(Number other) const {
    return Number{real - other.real, imag - other.imag}.size();
  }
};

OPSMITH_HOST_DEVICE double finite_part(double value) { return isfinite(value) ? value : 0; }
OPSMITH_HOST_DEVICE double square(double value) { return value * value; }

OPSMITH_HOST_DEVICE Number read(const TensorView& tensor, int64_t index) {
  const auto* doubles = static_cast<const double*>(tensor.data);
  const auto* floats = static_cast<const float*>(tensor.data);
  if (tensor.dtype == DType::float64) return {doubles[index]};
  if (tensor.dtype == DType::complex128) return {doubles[2 * index], doubles[2 * index + 1]};
  if (tensor.dtype == DType::complex64) return {floats[2 * index], floats[2 * index + 1]};
  return {load_as<float>(tensor.data, tensor.dtype, index)};
}

/// To nearest, in a format with this unit roundoff and exponents enough.
OPSMITH_HOST_DEVICE double rounded(double value, double unit) {
  if (fabs(value) * unit <= 1) return value;  // the callers' values are whole
  int exponent = 0;
  const double fraction = frexp(value, &exponent);
  return ldexp(rint(fraction / unit) * unit, exponent);
}

OPSMITH_HOST_DEVICE Number saturated(Number value, double limit) {
  return limit > 0 && fabs(value.real) > limit ? Number{copysign(limit, value.real)} : value;
}

struct Element {
  Number truth, peer;
  double size, summed, stages, bound;
  bool can_be_exact;

  OPSMITH_HOST_DEVICE Element(const Answer& answer, int64_t index)
      : truth(saturated(read(answer.truth, index), answer.saturation)),
        peer(saturated(read(answer.peer, index), answer.saturation)),
        size(finite_part(truth.size())),
        summed(answer.summed ? answer.summed[index] : 0),
        stages(answer.stages ? answer.stages[index] : 0),
        bound(answer.unit * (size + stages) + answer.per_summed * summed + answer.slack),
        can_be_exact(size <= answer.exact_size && summed <= answer.exact_summed &&
                     stages <= answer.exact_stages) {
    if (isnan(bound)) bound = INFINITY;
  }
};

struct AnswerPass {
  static constexpr int kMaxima = 0;
  static constexpr int kFigures = sizeof(AnswerFigures) / sizeof(double);
  Answer answer;

  OPSMITH_HOST_DEVICE void operator()(int64_t index, double (&figures)[kFigures]) const {
    auto& [irregular, inexact, telling, size_2, size_4, peer_error_2, summed_2, stages_2] = figures;
    const Element e(answer, index);
    const Number stored{rounded(e.truth.real, answer.unit), rounded(e.truth.imag, answer.unit)};
    irregular += !(e.truth.finite() && e.peer.finite() && e.size + finite_part(e.bound) < answer.largest);
    inexact += !e.truth.whole() || (e.can_be_exact && !e.peer.same(stored));
    telling += e.size > e.bound;
    size_2 += square(e.size);
    size_4 += square(square(e.size));
    peer_error_2 += square(finite_part(e.peer.distance(e.truth)));
    summed_2 += square(finite_part(e.summed));
    stages_2 += square(finite_part(e.stages));
  }
};

struct ErrorPass {
  static constexpr int kMaxima = 1;
  static constexpr int kFigures = sizeof(ErrorFigures) / sizeof(double);
  Answer answer;
  TensorView got;
  bool exact;
  double* details;
  int64_t count;

  OPSMITH_HOST_DEVICE void operator()(int64_t index, double (&figures)[kFigures]) const {
    auto& [worst, error_2, wrong] = figures;
    Element e(answer, index);
    const double margin = finite_part(e.bound);
    const bool borderline = fabs(e.truth.size() - answer.largest) <= margin;
    if (e.size - margin > answer.largest && answer.truth.dtype == DType::float64) e.truth.real *= INFINITY;
    if (exact && e.can_be_exact) e.truth = e.peer, e.bound = 0;

    const Number value = saturated(read(got, index), answer.saturation);
    const double error = value.same(e.truth) ? 0 : value.distance(e.truth);
    // Where PyTorch disagrees with itself on being finite, that depends on the order of operations.
    const bool excused = borderline || (!(e.truth.finite() && e.peer.finite()) && !e.peer.same(e.truth));
    double ratio = error == 0 || excused ? 0 : error / e.bound;
    if (isnan(ratio)) ratio = INFINITY;
    if (ratio > worst) worst = ratio;
    error_2 += square(error);
    wrong += ratio > 1;
    if (details) details[index] = ratio, details[count + index] = e.bound;
  }
};

}  // namespace

void measure_answer(const Context& context, const Answer& answer, AnswerFigures* figures) {
  reduce(context, AnswerPass{answer}, answer.truth.numel(), &figures->irregular);
}

void measure_errors(const Context& context, const Answer& answer, const TensorView& got, bool exact,
                    double* details, ErrorFigures* figures) {
  reduce(context, ErrorPass{answer, got, exact, details, got.numel()}, got.numel(), &figures->worst);
}

}  // namespace opsmith::check
