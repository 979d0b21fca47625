#include "../../common/runs.h"
#include "opsmith/device/activation.h"
#include "opsmith/device/each.cuh"
#include "passes.h"

namespace opsmith::moe {
namespace {

/// Fills each run of a matrix with what `Step` gives for its row and first column.
template <class Step>
struct RunsJob {
  Step step;
  Runs out;
  int64_t elements;

  template <class A>
  OPSMITH_HOST_DEVICE void compute(int64_t index) const {
    const int64_t row = index / out.across();
    const int64_t column = (index - row * out.across()) * kRun;
    out.store(row * out.row_stride, column, step.template run<A>(row, column));
  }
};

template <class Step>
void fill_runs(const Context& context, const TensorView& out, const Step& step) {
  const RunsJob<Step> job{step, Runs(out), out.shape[0] * Runs(out).across()};
  out.dtype == DType::float64 ? device::for_each_element<double>(context, job)
                              : device::for_each_element<float>(context, job);
}

struct Gather {
  Runs x;
  const int32_t* tokens;

  template <class A>
  OPSMITH_HOST_DEVICE Run<A> run(int64_t row, int64_t column) const {
    return x.load<A>(tokens[row] * x.row_stride, column);
  }
};

struct Gate {
  Runs gate, up;
  Activation activation;

  template <class A>
  OPSMITH_HOST_DEVICE Run<A> run(int64_t row, int64_t column) const {
    const Run<A> opening = gate.load<A>(row * gate.row_stride, column);
    Run<A> result = up.load<A>(row * up.row_stride, column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) result.values[i] *= activate(activation, opening.values[i]);
    return result;
  }
};

struct Combine {
  Runs y, weights;
  const int32_t* rows;

  template <class A>
  OPSMITH_HOST_DEVICE Run<A> run(int64_t token, int64_t column) const {
    if constexpr (std::is_same_v<A, float>) {
      // With the dtype known, several rows' loads are in flight at once.
      if (y.vectors && y.dtype == DType::bfloat16)
        return sum<A, 4>(y.known_as(DType::bfloat16), token, column);
      if (y.vectors && y.dtype == DType::float16) return sum<A, 4>(y.known_as(DType::float16), token, column);
    }
    return sum<A, 1>(y, token, column);
  }

  template <class A, int kAtOnce>
  OPSMITH_HOST_DEVICE Run<A> sum(const Runs& from, int64_t token, int64_t column) const {
    const auto top = static_cast<int>(weights.columns);
    Run<A> total{};
#pragma unroll 1
    for (int first = 0; first < top; first += kAtOnce) {
      int places[kAtOnce];
      A factors[kAtOnce];
      Run<A> terms[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) places[j] = first + j < top ? rows[token * top + first + j] : -1;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const int slot = first + j < top ? first + j : first;
        factors[j] = weights.element<A>(token * weights.row_stride + slot * weights.column_stride);
      }
      // A branch after these loads would let the compiler put each off until its use.
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        terms[j] = from.load<A>((places[j] < 0 ? 0 : places[j]) * from.row_stride, column);
#pragma unroll
      for (int i = 0; i < kAtOnce * kRun; ++i) {
        const A sum = total.values[i % kRun] + factors[i / kRun] * terms[i / kRun].values[i % kRun];
        total.values[i % kRun] = places[i / kRun] < 0 ? total.values[i % kRun] : sum;
      }
    }
    return total;
  }
};

TensorView columns_of(TensorView x, int64_t first, int64_t count) {
  x.shape[1] = count;
  return {x, x.as<char>() + first * x.strides[1] * size_of(x.dtype)};
}

}  // namespace

void gather(const Context& context, const TensorView& x, const int32_t* tokens, const TensorView& out) {
  fill_runs(context, out, Gather{Runs(x), tokens});
}

void gate(const Context& context, const TensorView& sums, Activation activation, const TensorView& out) {
  const int64_t inner = out.shape[1];
  fill_runs(context, out,
            Gate{Runs(columns_of(sums, 0, inner)), Runs(columns_of(sums, inner, inner)), activation});
}

void combine(const Context& context, const TensorView& y, const int32_t* rows, const TensorView& weights,
             const TensorView& out) {
  fill_runs(context, out, Combine{Runs(y), Runs(weights), rows});
}

}  // namespace opsmith::moe
