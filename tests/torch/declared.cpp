// Small CPU operators, each of which uses some of the declarations.
#include <opsmith/gemm.h>

#include <cmath>

using namespace opsmith;

namespace {

int64_t calls = 0;

Layout dense(const Problem& problem, DType dtype, const Dims& shape) {
  return {dtype, problem.device(), shape};
}

/// Element (row, column) of a float32 tensor with one or two dimensions.
float& at(const TensorView& x, int64_t row, int64_t column = 0) {
  return x.as<float>()[row * x.strides[0] + (x.rank() > 1 ? column * x.strides[1] : 0)];
}

const Operator put_rows(
    "put_rows", {input("cache").mutated(), input("rows").unique_indices_into("cache"), input("values")},
    [](const Problem& problem) {
      expect<WrongType>(problem["values"].dtype == problem["cache"].dtype, "dtypes differ");
      return Result{};
    });

struct PutRows : Plan {
  void run(const Context&, const Call& call) const override {
    for (int64_t i = 0; i < call["rows"].numel(); ++i) {
      const int64_t row = call["rows"].as<int64_t>()[i * call["rows"].strides[0]];
      for (int64_t j = 0; j < call["cache"].shape[1]; ++j)
        at(call["cache"], row, j) = at(call["values"], i, j);
    }
  }
};
const KernelOf<PutRows> put_rows_kernel({.name = "cpu", .operators = "put_rows", .device = DeviceKind::cpu});

/// Each row's sum of exponentials and the place of its maximum. It counts its calls in `count`.
const Operator sum_exp("sum_exp",
                       {input("x").batched(), input("count").optional().mutated(), output("out"),
                        output("place").no_gradient(), output("terms").saved_for_backward()},
                       [](const Problem& problem) {
                         const Layout& x = problem["x"];
                         expect<WrongType>(x.dtype == DType::float32, "x must be float32");
                         expect(x.rank() == 2, "x must be a matrix");
                         const Layout rows = dense(problem, x.dtype, {x.shape[0]});
                         return Result{{rows, rows, dense(problem, x.dtype, x.shape)}, 3.0 * x.numel()};
                       },
                       {.autocast = Autocast::float32});

struct SumExp : Plan {
  void run(const Context&, const Call& call) const override {
    ++calls;
    if (call.has("count")) at(call["count"], 0) = static_cast<float>(calls);
    const TensorView& x = call["x"];
    for (int64_t row = 0; row < x.shape[0]; ++row) {
      float total = 0;
      int64_t place = 0;
      for (int64_t j = 0; j < x.shape[1]; ++j) {
        total += std::exp(at(x, row, j));
        if (at(x, row, j) > at(x, row, place)) place = j;
        if (call.has("terms")) at(call["terms"], row, j) = std::exp(at(x, row, j));
      }
      at(call["out"], row) = total;
      at(call["place"], row) = static_cast<float>(place);
    }
  }
};
const KernelOf<SumExp> sum_exp_kernel(
    {.name = "cpu", .operators = "sum_exp", .device = DeviceKind::cpu, .saves = true});
const KernelOf<SumExp> inference_kernel(
    {.name = "inference", .operators = "sum_exp", .device = DeviceKind::cpu, .rank = -1});

const Operator count_calls("count_calls", {input("x")},
                           [](const Problem& problem) { return Result{{dense(problem, DType::int64, {})}}; });

struct CountCalls : Plan {
  void run(const Context&, const Call& call) const override { *call["out"].as<int64_t>() = calls; }
};
const KernelOf<CountCalls> count_kernel({.name = "cpu",
                                         .operators = "count_calls",
                                         .device = DeviceKind::cpu});

/// A layer whose names mislead: `bias` is added last, and `residual` is a float32 factor.
const Operator layer("misnamed",
                     {input("left").as(Role::a), input("right").as(Role::weight),
                      input("bias").optional().as(Role::residual), input("residual").keeps_dtype()},
                     [](const Problem& problem) {
                       expect<WrongType>(problem["residual"].dtype == DType::float32,
                                         "residual must be float32");
                       const Layout& left = problem["left"];
                       return Result{
                           {dense(problem, left.dtype, {left.shape[0], problem["right"].shape[0]})}};
                     });

struct Layer : Plan {
  explicit Layer(const Problem& problem) : gemm(problem) {}

  void run(const Context&, const Call& call) const override {
    const GemmCall g = gemm.bind(call);
    for (int64_t row = 0; row < g.m; ++row) {
      for (int64_t column = 0; column < g.n; ++column) {
        float sum = 0;
        for (int64_t k = 0; k < g.k; ++k) sum += g.a.load<float>({}, row, k) * g.b.load<float>({}, k, column);
        g.finish({}, row, column, sum * *call["residual"].as<float>());
      }
    }
  }

  Gemm gemm;
};
const KernelOf<Layer> layer_kernel({.name = "cpu", .operators = "misnamed", .device = DeviceKind::cpu});

}  // namespace
