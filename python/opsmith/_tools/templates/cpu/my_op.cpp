// my_op(x, y) = relu(x + y), on the CPU.
#include <opsmith/kernel.h>

using namespace opsmith;

// The operator: which calls are valid, and what they return.
Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &y = problem["y"];
  expect(y.shape == x.shape, "y has shape ", y.shape, ", but x has shape ", x.shape);
  expect<WrongType>(y.dtype == x.dtype, "y has dtype ", y.dtype, ", but x has dtype ", x.dtype);
  return {.outputs = {Layout(x.dtype, x.device, x.shape)}, .flops = 2.0 * x.numel()};
}
const Operator op("my_op", {input("x"), input("y")}, describe);

// A kernel: which of those calls it takes, and how it runs them.
struct AddRelu : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["x"].dtype == DType::float32, "it takes float32, not ", problem["x"].dtype);
    for (const char* name : {"x", "y", "out"}) require(problem[name].contiguous(), name, " isn't contiguous");
    offers.add();
  }

  void run(const Context&, const Call& call) const override {
    const float* x = call["x"].as<float>();
    const float* y = call["y"].as<float>();
    float* out = call["out"].as<float>();
    for (int64_t i = 0, count = call["out"].numel(); i < count; ++i) {
      const float sum = x[i] + y[i];
      out[i] = sum < 0 ? 0.0f : sum;  // unlike fmaxf, this keeps NaN
    }
  }
};
const KernelOf<AddRelu> kernel({.name = "cpu", .operators = "my_op", .device = DeviceKind::cpu});
