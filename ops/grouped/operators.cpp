// The signatures of the grouped products, and the rules for their arguments.
#include "opsmith/operator.h"

namespace opsmith::grouped {
namespace {

Result describe(const Problem& problem, int rank_of_b) {
  const Layout& a = problem["a"];
  const Layout& b = problem["b"];
  const Layout& offsets = problem["offsets"];
  expect<WrongType>(is_floating(a.dtype) && !is_fp8(a.dtype), "a has dtype ", a.dtype,
                    ", but must be bfloat16, float16, float32 or float64");
  expect<WrongType>(b.dtype == a.dtype, "b has dtype ", b.dtype, ", but a has dtype ", a.dtype);
  expect<WrongType>(offsets.dtype == DType::int32, "offsets has dtype ", offsets.dtype,
                    ", but must be int32");
  expect(offsets.rank() == 1, "offsets has shape ", offsets.shape, ", but must have one dimension");
  expect(a.rank() == 2 && b.rank() == rank_of_b, "a has shape ", a.shape, " and b has shape ", b.shape,
         ", but a must have two dimensions, and b two or three");
  expect(a.shape[1] == b.shape[-2], "a has shape ", a.shape, " and b has shape ", b.shape,
         ": the sizes to sum over, ", a.shape[1], " and ", b.shape[-2], ", must be equal");
  expect(rank_of_b == 2 || b.shape[0] == offsets.shape[0], "b has ", b.shape[0],
         " matrices, but offsets has ", offsets.shape[0], " ends");
  const DType out = problem.dtype("out_dtype", a.dtype);
  expect<WrongType>(out == a.dtype || (is_half(a.dtype) && out == DType::float32), "out_dtype is ", out,
                    ", but ", a.dtype, " inputs give ", a.dtype, is_half(a.dtype) ? " or float32" : "");
  const Dims shape =
      rank_of_b == 3 ? Dims{a.shape[0], b.shape[-1]} : Dims{offsets.shape[0], a.shape[0], b.shape[-1]};
  return {.outputs = {Layout(out, problem.device(), shape)},
          .flops = 2 * static_cast<double>(a.numel()) * static_cast<double>(b.shape[-1])};
}

const Operator of_rows{"grouped_matmul",
                       {input("a"), input("b"), input("offsets").offsets_into("a"), dtype("out_dtype")},
                       [](const Problem& problem) { return describe(problem, 3); }};

const Operator of_terms{"_grouped_sums",
                        {input("a"), input("b"), input("offsets").offsets_into("b"), dtype("out_dtype")},
                        [](const Problem& problem) { return describe(problem, 2); }};

}  // namespace
}  // namespace opsmith::grouped
