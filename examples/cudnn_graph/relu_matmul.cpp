// relu_matmul(a, b) = relu(a) @ b, on batches of matrices. cuDNN applies the ReLU inside the product's main
// loop, so relu(a) never reaches memory.
#include <opsmith/vendor/cudnn_frontend.h>

using namespace opsmith;
namespace fe = cudnn_frontend;

Result describe(const Problem& problem) {
  const Layout &a = problem["a"], &b = problem["b"];
  expect(a.rank() == 3 && b.rank() == 3 && a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1],
         "a has shape ", a.shape, " and b has shape ", b.shape, ", but they must be [B, M, K] and [B, K, N]");
  expect<WrongType>(b.dtype == a.dtype, "b has dtype ", b.dtype, ", but a has dtype ", a.dtype);
  const Layout out(a.dtype, a.device, {a.shape[0], a.shape[1], b.shape[2]});
  return {.outputs = {out}, .flops = 2.0 * out.numel() * a.shape[2]};
}
const Operator op("relu_matmul", {input("a"), input("b")}, describe);

class ReluMatmul : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require(is_half(problem["a"].dtype), "it takes float16 and bfloat16, not ", problem["a"].dtype);
    for (const char* name : {"a", "b", "out"}) {
      require(problem[name].numel() > 0, name, " is empty");
      require(problem[name].contiguous(), name, " isn't contiguous");
    }
    offers.add();
  }

  ReluMatmul(const Problem& problem, Planner& planner) {
    const auto active = graph_.pointwise(fe::PointwiseMode_t::RELU_FWD, graph_.input("a", problem["a"]));
    // Values between steps are float32 unless told otherwise, and the tensor cores need a half type.
    active->set_data_type(vendor::frontend_type(problem["a"].dtype));
    const auto product =
        graph_->matmul(active, graph_.input("b", problem["b"]), fe::graph::Matmul_attributes());
    graph_.output(product, "out", problem["out"]);
    graph_.build(problem, planner);  // declines if cuDNN has no engine for it
  }

  void run(const Context& context, const Call& call) const override { graph_.run(context, call); }

 private:
  vendor::FrontendGraph graph_;
};
const KernelOf<ReluMatmul> kernel({.name = "cudnn_frontend", .operators = "relu_matmul"});
