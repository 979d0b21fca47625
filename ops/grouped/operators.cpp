// The signatures of the grouped products, and the rules for their arguments.
#include "../common/scales.h"
#include "opsmith/activation.h"
#include "opsmith/operator.h"

namespace opsmith::grouped {
namespace {

void expect_indices(const Problem& problem, const char* name) {
  const Layout& x = problem[name];
  expect<WrongType>(x.dtype == DType::int32, name, " has dtype ", x.dtype, ", but must be int32");
  expect(x.rank() == 1, name, " has shape ", x.shape, ", but must have one dimension");
}

DType dtype_of_plain(const Problem& problem) {
  const DType in = problem["a"].dtype;
  expect<WrongType>(size_of(in) > 1 || problem["b"].rank() == 2, "a has dtype ", in,
                    ", which needs scale_a and scale_b");
  expect<WrongType>(is_floating(in) && !is_fp8(in), "a has dtype ", in,
                    ", but must be bfloat16, float16, float32 or float64");
  expect<WrongType>(problem["b"].dtype == in, "b has dtype ", problem["b"].dtype, ", but a has dtype ", in);
  const DType out = problem.dtype("out_dtype", in);
  expect<WrongType>(out == in || (is_half(in) && out == DType::float32), "out_dtype is ", out, ", but ", in,
                    " inputs give ", in, is_half(in) ? " or float32" : "");
  return out;
}

Result describe(const Problem& problem, int rank_of_b) {
  const Layout& a = problem["a"];
  const Layout& b = problem["b"];
  const bool scaled = problem.has("scale_a");
  expect(scaled == problem.has("scale_b"), "scale_a and scale_b must be given together");
  if (scaled) expect_8bit_pair(a, b);
  const DType dtype = scaled ? dtype_of_scaled(problem) : dtype_of_plain(problem);
  expect_indices(problem, "offsets");
  const int64_t groups = problem["offsets"].shape[0];
  expect(a.rank() == 2 && b.rank() == rank_of_b, "a has shape ", a.shape, " and b has shape ", b.shape,
         ", but a must have two dimensions, and b two or three");
  expect(a.shape[1] == b.shape[-2], "a has shape ", a.shape, " and b has shape ", b.shape,
         ": the sizes to sum over, ", a.shape[1], " and ", b.shape[-2], ", must be equal");
  expect(rank_of_b == 2 || b.shape[0] == groups, "b has ", b.shape[0], " matrices, but offsets has ", groups,
         " ends");
  const int64_t rows = problem.has("rows") ? problem["rows"].numel() : a.shape[0];
  const int64_t terms = a.shape[1];
  const int64_t columns = b.shape[-1];
  const Dims shape = rank_of_b == 3 ? Dims{rows, columns} : Dims{groups, rows, columns};
  if (scaled) {
    static_cast<void>(ScaleLayout(problem["scale_a"], "scale_a", shape, -2, terms));
    scale_of_groups(problem["scale_b"], groups, columns, terms);
  }
  return {.outputs = {Layout(dtype, problem.device(), shape)},
          .flops = 2 * static_cast<double>(rows * terms) * static_cast<double>(columns)};
}

Result describe_gated(const Problem& problem) {
  expect_indices(problem, "rows");
  Result result = describe(problem, 3);
  const Layout& up = problem["up"];
  expect(up.shape == problem["b"].shape, "up has shape ", up.shape, ", but b has shape ", problem["b"].shape);
  expect<WrongType>(up.dtype == problem["b"].dtype, "up has dtype ", up.dtype, ", but b has dtype ",
                    problem["b"].dtype);
  result.flops *= 2;
  return result;
}

const Operator of_rows{"grouped_matmul",
                       {input("a"), input("b"), input("offsets").offsets_into("a"), dtype("out_dtype"),
                        input("scale_a").optional().keeps_dtype(), input("scale_b").optional().keeps_dtype()},
                       [](const Problem& problem) { return describe(problem, 3); }};

const Operator of_terms{"_grouped_sums",
                        {input("a"), input("b"), input("offsets").offsets_into("b"), dtype("out_dtype")},
                        [](const Problem& problem) { return describe(problem, 2); }};

/// activation(a[rows] @ b) · (a[rows] @ up), for each group: the first half of a layer of experts.
const Operator gated{"_gated_grouped_matmul",
                     {input("a"), input("rows").indices_into("a"), input("b"), input("up"),
                      input("offsets").offsets_into("rows"), activation().defaults_to("silu")},
                     describe_gated};

}  // namespace
}  // namespace opsmith::grouped
