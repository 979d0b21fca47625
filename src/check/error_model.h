// The error model says how much error honest arithmetic makes. `check`, `bench` and the autotuner all take
// their tolerances from here.
#pragma once

#include "opsmith/operator.h"

namespace opsmith::check {

/// The error of a sum of products, in any order. The checker's bounds on elements and gradients rest on it.
struct Summation {
  double worst;        ///< the most that one sum may be off, relative to the sum of its terms' magnitudes
  double typical;      ///< the most that the RMS error may be on zero-mean data, relative to the sums' size
  double exact_up_to;  ///< integers sum exactly while their magnitudes total no more than this
};
Summation summation(DType dtype, Precision precision, bool on_gpu, double terms);

/// The relative error that `bench` allows in a norm of a result whose unit roundoff is `unit`. `torch_error`
/// is PyTorch's own error on the case, which shows its conditioning.
double normwise_tolerance(double unit, Precision precision, double torch_error);

/// How far two kernels' results may be apart, as a share of an element's size plus the output's RMS. `depth`
/// is the number of terms in an element, estimated from the problem's FLOPs.
double agreement_tolerance(const Problem& problem, const Layout& out, double depth);

}  // namespace opsmith::check
