// Softmax over a sparse matrix's rows, for the host and the GPU.
#pragma once

#include "opsmith/kernel.h"
#include "opsmith/sparse/arguments.h"
#include "opsmith/sparse/product.h"

namespace opsmith::sparse {

/// Probabilities are positive and often equal, so rounding errors in a float32 row sum wouldn't cancel.
using RowSum = double;

struct DirectSoftmax {
  explicit DirectSoftmax(const Call& call)
      : in{call["A_values"].data, call["A_values"].strides[0]},
        out{call["out"].data, call["out"].strides[0]},
        indptr(call.prepared<Pattern>("A").indptr().as<int32_t>()),
        rows(call.prepared<Pattern>("A").rows()) {}

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    using A = Accumulator<T>;
    const auto value = [&](int64_t at) { return static_cast<A>(in.at<T>(at, 0)); };
    const auto larger = [](A a, A b) { return a > b ? a : b; };
    const int64_t first = int64_t{indptr[row]} + lanes.index;
    const int64_t end = indptr[row + 1];
    A row_max = -INFINITY;
    for (int64_t at = first; at < end; at += Lanes::kSize) row_max = larger(value(at), row_max);
    row_max = lanes.reduce(row_max, larger);
    if (row_max == -INFINITY) row_max = 0;  // a fully masked row then sums to 0, and not to NaN

    RowSum partial_sum = 0;
    for (int64_t at = first; at < end; at += Lanes::kSize) partial_sum += std::exp(value(at) - row_max);
    const auto row_sum = static_cast<A>(lanes.sum(partial_sum));
    for (int64_t at = first; at < end; at += Lanes::kSize)
      out.at<T>(at, 0) = static_cast<T>(row_sum == 0 ? 0 : std::exp(value(at) - row_max) / row_sum);
  }

  Dense in;
  Dense out;
  const int32_t* indptr;
  int64_t rows;
};

}  // namespace opsmith::sparse
