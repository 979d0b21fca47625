// rms_norm(x, weight, eps=1e-6) = x / sqrt(mean(x², last dimension) + eps) * weight. See kernels/ for how.
#include <opsmith/operator.h>

using namespace opsmith;

namespace {

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"];
  expect(x.rank() > 0 && weight.shape == Dims{x.shape[-1]}, "weight has shape ", weight.shape,
         ", but must match the last dimension of x, whose shape is ", x.shape);
  expect<WrongType>(x.dtype == DType::float32 || is_half(x.dtype), "x has dtype ", x.dtype,
                    ", but must be float32, float16 or bfloat16");
  expect<WrongType>(weight.dtype == x.dtype, "weight has dtype ", weight.dtype, ", but x has ", x.dtype);
  expect(problem.real("eps") >= 0, "eps is ", problem.real("eps"), ", but can't be negative");
  return {.outputs = {Layout(x.dtype, x.device, x.shape)}, .flops = 4.0 * x.numel()};
}

const Operator op("rms_norm", {input("x"), input("weight"), real("eps").defaults_to(1e-6)}, describe);

}  // namespace
