// The operators by their definitions, for the host and the GPU.
#pragma once

#include "opsmith/gemm.h"
#include "opsmith/sparse/matrix.h"
#include "opsmith/sparse/product.h"

namespace opsmith::sparse {

struct DirectLinear {
  DirectLinear(const Call& given, const GemmCall& call)
      : call(call),
        is_dense(given.has("weight")),
        values(is_dense ? Dense::of(given["weight"])
                        : Dense{given["W_values"].data, given["W_values"].strides[0]}),
        indptr(given.prepared<Pattern>("W").indptr().as<int32_t>()),
        indices(given.prepared<Pattern>("W").indices().as<int32_t>()),
        elements(call.batches * call.m * call.n) {}

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t element) const {
    using A = Accumulator<T>;
    const int64_t feature = element % call.n;
    const int64_t row = element / call.n % call.m;
    const BatchIndex batch = call.batch(element / call.n / call.m);
    A sum = 0;
    for (int32_t at = indptr[feature]; at < indptr[feature + 1]; ++at) {
      const T value = is_dense ? values.at<T>(feature, indices[at]) : values.at<T>(at, 0);
      sum += static_cast<A>(value) * static_cast<A>(*call.a.at<T>(batch, row, indices[at]));
    }
    call.finish(batch, row, feature, sum);
  }

  GemmCall call;
  bool is_dense;
  Dense values;  ///< the dense weight, or else the kept values as one column
  const int32_t* indptr;
  const int32_t* indices;
  int64_t elements;
};

/// Quantises each row to integers from -127 to 127, with its own scale. A row with a NaN or an infinity gets
/// a NaN scale, which propagates to every result that uses the row.
struct DirectQuantize {
  explicit DirectQuantize(const Call& call)
      : x(Dense::of(call["x"])),
        out(Dense::of(call["out"])),
        scales{call["scales"].data, call["scales"].strides[0]},
        rows(call["x"].shape[0]),
        width(call["x"].shape[1]) {}

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    const auto value = [&](int64_t column) { return static_cast<float>(x.at<T>(row, column)); };
    float amax = 0;
    for (int64_t i = lanes.index; i < width; i += Lanes::kSize) {
      const float size = fabsf(value(i));
      amax = fmaxf(amax, size < INFINITY ? size : INFINITY);  // fmaxf would pass over a NaN
    }
    amax = lanes.reduce(amax, [](float a, float b) { return fmaxf(a, b); });
    const float scale = amax < INFINITY ? amax * (1.0F / 127) : NAN;
    if (lanes.index == 0) scales.at<float>(row, 0) = scale;
    for (int64_t i = lanes.index; i < width; i += Lanes::kSize) {
      const float steps = scale > 0 ? rintf(value(i) / scale) : 0;
      out.at<int8_t>(row, i) = static_cast<int8_t>(fminf(fmaxf(steps, -127), 127));
    }
  }

  Dense x;
  Dense out;
  Dense scales;
  int64_t rows;
  int64_t width;
};

}  // namespace opsmith::sparse
