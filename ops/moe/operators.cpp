// The signature of a layer of experts, and the rules for its arguments.
#include "layer.h"
#include "opsmith/activation.h"

namespace opsmith::moe {
namespace {

void expect_weight(const Problem& problem, const QuantizedNames& names, const Dims& shape) {
  if (problem.has(names.scales)) return expect_quantized(problem, names, shape);
  const Layout& weight = problem[names.values];
  expect(!problem.has(names.zeros), names.zeros, " is given without ", names.scales);
  expect(weight.shape == shape, names.values, " has shape ", weight.shape, ", but must have shape ", shape,
         ", since x has shape ", problem["x"].shape, " and down_weight has shape ",
         problem["down_weight"].shape);
  expect<WrongType>(weight.dtype == problem["x"].dtype, names.values, " has dtype ", weight.dtype,
                    ", but x has dtype ", problem["x"].dtype);
}

Result describe(const Problem& problem) {
  const Layout& x = problem["x"];
  const Layout& ids = problem["expert_ids"];
  const Layout& weights = problem["expert_weights"];
  for (const char* name : {"x", "expert_weights"}) {
    const DType dtype = problem[name].dtype;
    expect<WrongType>(is_floating(dtype) && !is_fp8(dtype), name, " has dtype ", dtype,
                      ", but must be bfloat16, float16, float32 or float64");
  }
  expect<WrongType>(ids.dtype == DType::int32 || ids.dtype == DType::int64, "expert_ids has dtype ",
                    ids.dtype, ", but must be int32 or int64");
  expect(x.rank() == 2, "x has shape ", x.shape, ", but must have a row for each token");
  expect(ids.rank() == 2 && ids.shape[0] == x.shape[0], "expert_ids has shape ", ids.shape,
         ", but must be a matrix with a row for each of ", x.shape[0], " tokens");
  expect(weights.shape == ids.shape, "expert_weights has shape ", weights.shape,
         ", but expert_ids has shape ", ids.shape);
  for (const QuantizedNames& names : {kGateUp, kDown}) {
    expect(
        problem[names.values].rank() == 3 || (problem.has(names.scales) && problem[names.values].rank() == 5),
        names.values, " has shape ", problem[names.values].shape, ", but must have a matrix for each expert");
  }
  expect(problem.has("inner") || problem["down_weight"].rank() == 3,
         "down_weight is packed, so inner must give its columns");

  const Sizes sizes(problem);
  expect(sizes.experts <= kMostExperts, "there are ", sizes.experts, " experts, and the limit is ",
         kMostExperts);
  expect(sizes.slots() < (1 << 30), "expert_ids has ", sizes.slots(), " elements, and the limit is 2^30");
  expect_weight(problem, kGateUp, sizes.of_gate_up());
  expect_weight(problem, kDown, sizes.of_down());
  const double reached = std::min(
      static_cast<double>(sizes.slots()) / static_cast<double>(std::max<int64_t>(sizes.experts, 1)), 1.0);
  return {.outputs = {Layout(x.dtype, x.device, x.shape),
                      Layout(x.dtype, x.device, {sizes.slots(), 2 * sizes.inner})},
          .flops = 6 * static_cast<double>(sizes.slots() * sizes.hidden) * static_cast<double>(sizes.inner),
          .bytes = 2 * static_cast<double>(x.bytes()) +
                   reached * static_cast<double>(problem["gate_up_weight"].bytes() +
                                                 problem["down_weight"].bytes())};
}

Parameter part(const char* name) { return input(name).optional().keeps_dtype(); }

/// A weight that comes with scales is quantised. `sums` holds both projections, for the slots in sorted
/// order.
const Operator moe{
    "moe",
    {input("x"), input("gate_up_weight").packed(4), input("down_weight").packed(4),
     input("expert_ids").indices_into("down_weight"), input("expert_weights").keeps_dtype(),
     activation().defaults_to("silu"), part("gate_up_scales"), part("gate_up_zeros"),
     block_parameter("gate_up_block"), part("down_scales"), part("down_zeros"), block_parameter("down_block"),
     integer("inner").optional(), output("out"), output("sums").saved_for_backward()},
    describe};

}  // namespace
}  // namespace opsmith::moe
