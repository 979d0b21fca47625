// my_op(x, weight, stride=1, padding=0): a channels-last 2-D convolution, through cuDNN's backend API.
#include <opsmith/vendor/cudnn.h>

using namespace opsmith;
using vendor::CudnnGraph;

/// The same tensor, dense with its channels innermost. cuDNN reads the strides of size-1 dimensions too.
Layout channels_last(Layout layout) {
  const int64_t channels = layout.shape[1], row = layout.shape[3] * channels;
  layout.strides = {layout.shape[2] * row, 1, row, channels};
  return layout;
}

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"];
  const int64_t stride = problem.integer("stride"), padding = problem.integer("padding");
  expect(x.rank() == 4 && weight.rank() == 4 && x.shape[1] == weight.shape[1], "x has shape ", x.shape,
         " and weight has shape ", weight.shape, ", but they must be [N, C, H, W] and [K, C, R, S]");
  expect<WrongType>(weight.dtype == x.dtype, "weight has dtype ", weight.dtype, ", but x has ", x.dtype);
  expect(stride > 0, "stride is ", stride, ", but must be positive");
  expect(padding >= 0, "padding is ", padding, ", but can't be negative");
  Dims shape = {x.shape[0], weight.shape[0]};
  for (int axis : {2, 3}) {
    const int64_t room = x.shape[axis] + 2 * padding - weight.shape[axis];
    expect(room >= 0, "weight has shape ", weight.shape, ", which doesn't fit in x, of shape ", x.shape);
    shape.push_back(room / stride + 1);
  }
  const Layout out = channels_last({x.dtype, x.device, shape});
  return {.outputs = {out}, .flops = 2.0 * out.numel() * x.shape[1] * weight.shape[2] * weight.shape[3]};
}
const Operator op("my_op",
                  {input("x"), input("weight"), integer("stride").defaults_to(1),
                   integer("padding").defaults_to(0)},
                  describe);

CudnnGraph graph_of(const Problem& problem) {
  CudnnGraph graph;
  const auto x = graph.tensor(channels_last(problem["x"]));
  const auto weight = graph.tensor(channels_last(problem["weight"]));
  const auto out = graph.tensor(channels_last(problem["out"]));
  const int64_t stride = problem.integer("stride"), padding = problem.integer("padding");
  graph.convolution(vendor::ConvDirection::forward, x, weight, out,
                    {.stride = {stride, stride}, .padding = {padding, padding}});
  return graph;
}

struct Convolution : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    for (const char* name : {"x", "weight", "out"}) {
      const Layout& given = problem[name];
      const Layout wanted(given.dtype, given.device, given.shape, channels_last(given).strides);
      require(given.numel() > 0, name, " is empty");
      require(given.strides == wanted.strides, name, " isn't channels-last: its strides are ", given.strides);
    }
    graph_of(problem).offer(problem, offers);  // each of cuDNN's engines is a tuning candidate
  }

  Convolution(const Problem& problem, Planner& planner) : plan(graph_of(problem), problem, planner) {}

  void run(const Context& context, const Call& call) const override {
    plan.run(context, {call["x"].data, call["weight"].data, call["out"].data});
  }

  vendor::CudnnPlan plan;
};
const KernelOf<Convolution> kernel({.name = "cudnn", .operators = "my_op"});
