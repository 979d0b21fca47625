// The checker's passes over elements. Each is one launch, and leaves its figures in zeroed memory on the
// device, so that the checker can queue many runs and wait once.
#pragma once

#include "opsmith/context.h"

namespace opsmith::check {

/// The true value of one floating-point output, and how far from it each element may be:
/// `unit * (|truth| + stages) + per_summed * summed + slack`. The tensors are contiguous and of one shape.
struct Answer {
  TensorView truth;
  TensorView peer;       ///< PyTorch's result at the output's dtype
  const double* summed;  ///< the magnitude of each element's terms, or null
  const double* stages;  ///< the magnitude of what unfused stages would round, or null
  double unit;           ///< the output's unit roundoff
  double per_summed;
  double slack;
  double largest;  ///< the output's largest finite value
  /// From whole inputs, an element is exact if its magnitude, `summed` and `stages` are no more than these.
  double exact_size, exact_summed, exact_stages;
  /// If set, larger real values count as this one. Of two right kernels, only one may overflow.
  double saturation = 0;
};

/// Counts of elements, then sums of powers, in which whatever isn't finite counts as 0.
struct AnswerFigures {
  double irregular;  ///< not finite, or within their bound of overflowing
  double inexact;    ///< not whole, or missed by the peer although they could be exact
  double telling;    ///< further from zero than their bound
  double size_2, size_4, peer_error_2, summed_2, stages_2;
};
void measure_answer(const Context& context, const Answer& answer, AnswerFigures* figures);

struct ErrorFigures {
  double worst;    ///< the largest error over its bound
  double error_2;  ///< the sum of squared errors
  double wrong;    ///< the elements that are past their bounds
};
/// With `exact`, the elements that can be exact must be. `details`, unless null, gets every element's error
/// over its bound, followed by every element's bound.
void measure_errors(const Context& context, const Answer& answer, const TensorView& got, bool exact,
                    double* details, ErrorFigures* figures);

/// A tensor's place in a storage. Everything counts elements, and no stride is negative.
struct Placement {
  int element_bytes;
  int64_t length;  ///< of the storage
  int64_t start;
  Dims shape;
  Dims strides;
};

struct ChangeFigures {
  double before;   ///< how far before the tensor's first element the first change lies
  double past;     ///< how far past its last element the last change lies
  double changed;  ///< elements of the storage
  double own;      ///< those of them that belong to the tensor
};
/// Compares the bits of two storages. Where the tensor is `writable`, its own elements may go uncounted.
void measure_changes(const Context& context, const void* now, const void* then, const Placement& placement,
                     bool writable, ChangeFigures* figures);

}  // namespace opsmith::check
