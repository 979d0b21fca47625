// The signature of aggregation over a list of edges.
#include "opsmith/operator.h"

namespace opsmith::edges {
namespace {

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &sources = problem["sources"], &targets = problem["targets"];
  const int64_t rows = problem.integer("rows");
  expect<WrongType>(x.dtype == DType::float32 || x.dtype == DType::float64, "x has dtype ", x.dtype,
                    ", but must be float32 or float64, since the sums are kept in the result");
  for (const char* name : {"sources", "targets"}) {
    const DType dtype = problem[name].dtype;
    expect<WrongType>(dtype == DType::int32 || dtype == DType::int64, name, " has dtype ", dtype,
                      ", but must be int32 or int64");
  }
  expect(x.rank() == 2, "x has shape ", x.shape, ", but must have a row for each node");
  expect(sources.rank() == 1 && sources.shape == targets.shape && sources.numel() <= INT32_MAX,
         "sources has shape ", sources.shape, " and targets has shape ", targets.shape,
         ", but they must be vectors of one length, under 2^31");
  expect(rows >= 0, "rows is ", rows, ", but must not be negative");
  return {.outputs = {Layout(x.dtype, x.device, {rows, x.shape[1]})},
          .flops = 2 * static_cast<double>(sources.numel()) * static_cast<double>(x.shape[1])};
}

/// Adds each edge's source row of x to its target row of the result. A mean divides by the number of edges
/// that share the target, and its gradient by the number that share the source.
const Operator aggregate{
    "_aggregate",
    {input("x"), input("sources").indices_into("x"), input("targets").indices_into("rows"), integer("rows"),
     choice("mean_by", "none source target").defaults_to("none")},
    describe,
    {.autocast = Autocast::none}};

}  // namespace
}  // namespace opsmith::edges
