// The signatures of softmax and attention over a sparse matrix, and the rules for their arguments.
#include <cmath>

#include "direct.h"

namespace opsmith::sparse {
namespace {

Result describe_softmax(const Problem& problem) {
  const Layout& values = values_of(problem, "A");
  const Layout out(values.dtype, values.device, values.shape);
  return {.outputs = {out},
          .flops = 4.0 * static_cast<double>(out.numel()),
          .bytes = static_cast<double>(pattern_of(problem, "A").indptr().bytes() + 2 * out.bytes())};
}

Result describe_attention(const Problem& problem) {
  const Pattern& mask = pattern_of(problem, "mask");
  const Layout& q = real_operand(problem, "q");
  const Layout& k = problem["k"];
  const Layout& v = problem["v"];
  for (const char* name : {"q", "k", "v"}) {
    const Layout& x = problem[name];
    expect<WrongType>(x.dtype == q.dtype, name, " has dtype ", x.dtype, ", but q has dtype ", q.dtype);
    expect(x.rank() == 4, name, " has shape ", x.shape, ", but must be [batch, heads, length, dim]");
    expect(x.shape.drop_last(2) == q.shape.drop_last(2), name, " has shape ", x.shape, " and q has shape ",
           q.shape, ", but their batches and heads must be equal");
  }
  expect(k.shape[3] == q.shape[3], "k has shape ", k.shape, " and q has shape ", q.shape,
         ", but their last dimensions must be equal");
  expect(v.shape[2] == k.shape[2], "v has shape ", v.shape, " and k has shape ", k.shape,
         ", but their lengths must be equal");
  expect(mask.rows() == q.shape[2] && mask.columns() == k.shape[2], "mask has shape ",
         Dims{mask.rows(), mask.columns()}, ", but there are ", q.shape[2], " queries and ", k.shape[2],
         " keys");
  expect(!problem.has("scale") || std::isfinite(problem.real("scale")), "scale must be finite");

  Dims shape = q.shape;
  shape[3] = v.shape[3];
  const double pairs = static_cast<double>(q.shape[0] * q.shape[1]) * static_cast<double>(mask.nnz());
  return {.outputs = {{q.dtype, q.device, shape}},
          .flops = 2 * pairs * static_cast<double>(q.shape[3] + v.shape[3])};
}

const Operator softmax{"sparse_softmax", {prepared("A"), input("A_values")}, describe_softmax};

const Operator attention{"sparse_attention",
                         {input("q").batched(), input("k").batched(), input("v").batched(), prepared("mask"),
                          real("scale").optional()},
                         describe_attention};

}  // namespace

Attention::Attention(const Call& call)
    : q(Heads::of(call["q"])),
      k(Heads::of(call["k"])),
      v(Heads::of(call["v"])),
      out(Heads::of(call["out"])),
      indptr(call.prepared<Pattern>("mask").indptr().as<int32_t>()),
      heads(call["q"].shape[1]),
      all_heads(call["q"].shape[0] * heads),
      queries(call["q"].shape[2]),
      keys(call["k"].shape[2]),
      head_dim(call["q"].shape[3]),
      value_dim(call["v"].shape[3]),
      scale(call.has("scale") ? call.real("scale")
                              : 1 / std::sqrt(static_cast<double>(std::max<int64_t>(head_dim, 1)))) {}

}  // namespace opsmith::sparse
