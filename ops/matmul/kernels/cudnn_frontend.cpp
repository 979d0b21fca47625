// A batched product through cuDNN's graph API, with bias, activation and residual fused.
#include "opsmith/vendor/cudnn_frontend.h"

#include "../../common/pack.h"

namespace opsmith {
namespace {

using Mode = vendor::fe::PointwiseMode_t;

using Node = vendor::FrontendGraph::Node;

Node activated(vendor::FrontendGraph& graph, Activation activation, const Node& x) {
  const auto constant = [&](float value) {
    return graph->tensor(vendor::fe::graph::Tensor_attributes(value));
  };
  switch (activation) {
    case Activation::relu:
      return graph.pointwise(Mode::RELU_FWD, x);
    case Activation::gelu: {
      // GELU_FWD may run as the tanh form, so the exact one is spelled out.
      const Node erf = graph.pointwise(Mode::ERF, graph.pointwise(Mode::MUL, x, constant(0.70710678f)));
      const Node half = graph.pointwise(Mode::MUL, x, constant(0.5f));
      return graph.pointwise(Mode::MUL, half, graph.pointwise(Mode::ADD, erf, constant(1)));
    }
    case Activation::gelu_tanh:
      return graph.pointwise(Mode::GELU_APPROX_TANH_FWD, x);
    case Activation::silu:
      return graph.pointwise(Mode::SWISH_FWD, x);
    case Activation::sigmoid:
      return graph.pointwise(Mode::SIGMOID_FWD, x);
    case Activation::none:
      break;
  }
  return x;
}

/// cuDNN's matrices have exactly three dimensions, and one that is broadcast has size 1.
Layout layout_of(const Matrix& x, const Gemm& gemm, Device device) {
  const int64_t batches = x.batch_stride() ? gemm.batches() : 1;
  const int64_t rows = x.row_stride ? x.rows : 1;
  const int64_t columns = x.column_stride ? x.columns : 1;
  Layout layout(x.dtype, device, {batches, rows, columns});
  if (rows > 1) layout.strides[1] = x.row_stride;
  if (columns > 1) layout.strides[2] = x.column_stride;
  layout.strides[0] =
      batches > 1 ? x.batch_stride() : std::max(rows * layout.strides[1], columns * layout.strides[2]);
  layout.alignment = x.alignment;
  return layout;
}

class CudnnFrontendGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    const DType dtype = gemm.a.dtype;
    require(is_half(dtype) || dtype == DType::float32, gemm.a.argument, " has dtype ", dtype,
            ", not float16, bfloat16 or float32");
    // No numerical note tells these engines from exact ones.
    require(dtype != DType::float32 || gemm.precision != Precision::highest,
            "its engines round float32 to TF32, and precision is \"highest\"");
    require(std::min({gemm.m, gemm.n, gemm.k}) > 1, "M, N and K are ", gemm.m, ", ", gemm.n, " and ", gemm.k,
            ", but must each be over 1");
    require(gemm.batch.size() <= 1, "the batch dimensions ", gemm.batch, " don't merge into one");
    require(gemm.batches() == 1 || gemm.a.batch_stride() || gemm.b.batch_stride(),
            "both operands are broadcast over the batch");
    require(gemm.batches() <= 65535, "the batch is ", gemm.batches(), ", which is over 65535");
    require(problem["out"].numel() <= INT32_MAX, "out has ", problem["out"].numel(),
            " elements, which is over 2^31");
    require(gemm.unit_alpha && (gemm.unit_beta || !gemm.addend), "alpha or beta isn't 1");
    require(!problem.is_output_too("c") && !problem.is_output_too("residual"),
            "it doesn't update out in place");
    for (const Matrix& x : {gemm.a, gemm.b}) {
      require(has_aligned_rows(x) || has_aligned_rows(x.transposed()), x.argument,
              " has neither rows nor columns that are contiguous and aligned to 16 bytes");
    }
    for (Matrix x : {gemm.out, gemm.addend, gemm.residual}) {
      if (x.row_stride == 0) x.rows = 1;
      require(!x || has_aligned_rows(x), x ? x.argument : "",
              " doesn't have contiguous rows aligned to 16 bytes");
    }
    vendor::open(vendor::Name::cudnn);
    // Building a plan can take most of a second, so it runs only when forced or chosen by autotuning.
    offers.add();
  }

  CudnnFrontendGemm(const Problem& problem, Planner& planner) {
    const Gemm gemm(problem);
    const auto input = [&](const Matrix& x) {
      return graph_.input(x.argument, layout_of(x, gemm, problem.device()));
    };
    const auto a = input(gemm.a);
    auto result = graph_->matmul(a, input(gemm.b), vendor::fe::graph::Matmul_attributes());
    if (gemm.addend) result = graph_.pointwise(Mode::ADD, result, input(gemm.addend));
    result = activated(graph_, gemm.activation, result);
    if (gemm.residual) result = graph_.pointwise(Mode::ADD, result, input(gemm.residual));
    graph_.output(result, "out", layout_of(gemm.out, gemm, problem.device()));
    gemm.explain(planner);
    graph_.build(problem, planner);
  }

  void run(const Context& context, const Call& call) const override { graph_.run(context, call); }

 private:
  vendor::FrontendGraph graph_;
};

const KernelOf<CudnnFrontendGemm> kernel({.name = "cudnn_frontend", .operators = kPlainGemms, .rank = 5});

}  // namespace
}  // namespace opsmith
