// my_op(x, y) = relu(x + y)
#include <opsmith/element.h>
#include <opsmith/kernel.h>

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &y = problem["y"];
  expect(y.shape == x.shape, "y has shape ", y.shape, ", but x has shape ", x.shape);
  expect<WrongType>(y.dtype == x.dtype, "y has dtype ", y.dtype, ", but x has dtype ", x.dtype);
  return {.outputs = {Layout(x.dtype, x.device, x.shape)}, .flops = 2.0 * x.numel()};
}
const Operator op("my_op", {input("x"), input("y")}, describe);

__global__ void add_relu(const void* x, const void* y, void* out, DType dtype, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float sum = load_as<float>(x, dtype, i) + load_as<float>(y, dtype, i);
  store_as(out, dtype, i, sum < 0 ? 0.0f : sum);  // unlike fmaxf, this keeps NaN
}

struct AddRelu : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    const DType dtype = problem["x"].dtype;
    require(dtype == DType::float32 || is_half(dtype), "it takes float32 and half types, not ", dtype);
    for (const char* name : {"x", "y", "out"}) require(problem[name].contiguous(), name, " isn't contiguous");
    for (int threads : {256, 128, 512}) offers.add({{"threads", threads}});  // the first runs until tuned
  }

  AddRelu(const Problem&, Planner& planner) : threads(planner.config()["threads"]) {}

  void run(const Context& context, const Call& call) const override {
    const TensorView& out = call["out"];
    add_relu<<<ceil_div(out.numel(), threads), threads, 0, context.stream>>>(
        call["x"].data, call["y"].data, out.data, out.dtype, out.numel());
  }

  int threads;
};
const KernelOf<AddRelu> kernel({.name = "cuda", .operators = "my_op"});
