// scaled_branch(x, weight, row_scale, column_scale, skip): a linear layer on a residual branch, in one
// launch. It gives skip + row_scale[:, None] * column_scale * (x @ weight.T), as DropPath and LayerScale ask.
#include <opsmith/device/fused_gemm.cuh>

using namespace opsmith;

struct ScaleAndAdd {
  explicit ScaleAndAdd(const Call& call)
      : row_scale(call["row_scale"].as<float>()),
        column_scale(call["column_scale"].as<float>()),
        skip(call["skip"].as<__nv_bfloat16>()),
        columns(call["skip"].shape[1]) {}

  __device__ float operator()(float value, int row, int column) const {
    return __bfloat162float(skip[row * columns + column]) + row_scale[row] * column_scale[column] * value;
  }

  const float *row_scale, *column_scale;
  const __nv_bfloat16* skip;
  int64_t columns;
};

// The functor checks nothing, so whatever it assumes is checked here or in `offer`.
Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"];
  expect(x.rank() == 2 && weight.rank() == 2, "x has shape ", x.shape, " and weight has shape ", weight.shape,
         ", but they must be [M, K] and [N, K]");
  const int64_t m = x.shape[0], k = x.shape[1], n = weight.shape[0];
  const auto expect_tensor = [&](const char* name, DType dtype, const Dims& shape) {
    const Layout& given = problem[name];
    expect<WrongType>(given.dtype == dtype, name, " has dtype ", given.dtype, ", but must be ", dtype);
    expect(given.shape == shape, name, " has shape ", given.shape, ", but must have shape ", shape);
  };
  expect_tensor("x", DType::bfloat16, {m, k});
  expect_tensor("weight", DType::bfloat16, {n, k});
  expect_tensor("row_scale", DType::float32, {m});
  expect_tensor("column_scale", DType::float32, {n});
  expect_tensor("skip", DType::bfloat16, {m, n});
  return {.outputs = {Layout(x.dtype, x.device, {m, n})}, .flops = 2.0 * m * n * k};
}
const Operator op("scaled_branch",
                  {input("x"), input("weight"), input("row_scale"), input("column_scale"), input("skip")},
                  describe);

struct ScaledBranch : FusedGemm<ScaleAndAdd> {
  using FusedGemm::FusedGemm;

  static void offer(const Problem& problem, Offers& offers) {
    for (const char* name : {"row_scale", "column_scale", "skip"}) {
      require(problem[name].contiguous(), name, " isn't contiguous");
    }
    FusedGemm::offer(problem, offers);
  }
};
const KernelOf<ScaledBranch> kernel({.name = "cute", .operators = "scaled_branch"});
