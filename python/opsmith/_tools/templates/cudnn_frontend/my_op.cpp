// my_op(x, weight, bias) = relu(x @ weight.T + bias), as one fused cuDNN graph.
// cudnn-frontend's headers take about 20 s to compile.
#include <opsmith/vendor/cudnn_frontend.h>

using namespace opsmith;
namespace fe = cudnn_frontend;

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"], &bias = problem["bias"];
  expect(x.rank() == 2 && weight.rank() == 2 && x.shape[1] == weight.shape[1], "x has shape ", x.shape,
         " and weight has shape ", weight.shape, ", but they must be [M, K] and [N, K]");
  expect(bias.shape == Dims{weight.shape[0]}, "bias has shape ", bias.shape, ", but N is ", weight.shape[0]);
  expect<WrongType>(weight.dtype == x.dtype && bias.dtype == x.dtype, "x, weight and bias have dtypes ",
                    x.dtype, ", ", weight.dtype, " and ", bias.dtype, ", which must be the same");
  const Layout out(x.dtype, x.device, {x.shape[0], weight.shape[0]});
  return {.outputs = {out}, .flops = 2.0 * out.numel() * x.shape[1]};
}
const Operator op("my_op", {input("x"), input("weight"), input("bias")}, describe);

/// The tensor as a batch of one matrix, since cuDNN's products take exactly three dimensions.
Layout matrix(Layout layout, int64_t rows, int64_t columns, bool transposed = false) {
  layout.shape = {1, rows, columns};
  layout.strides = {rows * columns, transposed ? 1 : columns, transposed ? rows : 1};
  return layout;
}

struct FusedLayer : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(is_half(problem["x"].dtype), "it takes float16 and bfloat16, not ", problem["x"].dtype);
    for (const char* name : {"x", "weight", "bias", "out"}) {
      require(problem[name].contiguous() && problem[name].numel() > 0, name, " is empty or isn't contiguous");
    }
    offers.add();
  }

  FusedLayer(const Problem& problem, Planner& planner) {
    const int64_t m = problem["out"].shape[0], n = problem["out"].shape[1], k = problem["x"].shape[1];
    const auto x = graph.input("x", matrix(problem["x"], m, k));
    const auto weight = graph.input("weight", matrix(problem["weight"], k, n, /*transposed=*/true));
    const auto bias = graph.input("bias", matrix(problem["bias"], 1, n));
    const auto product = graph->matmul(x, weight, fe::graph::Matmul_attributes());
    const auto biased = graph.pointwise(fe::PointwiseMode_t::ADD, product, bias);
    graph.output(graph.pointwise(fe::PointwiseMode_t::RELU_FWD, biased), "out", matrix(problem["out"], m, n));
    graph.build(problem, planner);
  }

  void run(const Context& context, const Call& call) const override { graph.run(context, call); }

  vendor::FrontendGraph graph;
};
const KernelOf<FusedLayer> kernel({.name = "cudnn_frontend", .operators = "my_op"});
