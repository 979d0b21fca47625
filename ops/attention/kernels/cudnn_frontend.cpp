// cuDNN's fused attention, for inference, with no mask or a causal one.
#include "opsmith/vendor/cudnn_frontend.h"

#include "../tiled/plan.h"

namespace opsmith::attention {
namespace {

class CudnnAttention : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require_tiled(problem, offers.context());
    const Attention call(problem);
    require(call.dtype != DType::float16, "in float16, its small probabilities lose their bits to underflow");
    for (const char* name : {"mask", "window", "lengths"}) require(!problem.has(name), "it takes no ", name);
    require(!problem.flag("causal") || call.queries == call.keys || call.queries == 1,
            "it is causal only for one query, or for as many as there are keys");
    require(call.scale > 1e-30 && call.keys > 1, "it needs a positive scale and several keys");
    for (const char* name : {"q", "k", "v", "out"}) {
      const Layout& x = problem[name];
      int64_t span = 0;
      for (int i = 0; i < 4; ++i) span += (x.shape[i] - 1) * x.strides[i];
      require(std::ranges::min(x.strides) > 0 && span <= INT32_MAX, name, " is ", x,
              ", which is broadcast or too large");
    }
    vendor::open(vendor::Name::cudnn);
    // Building a plan compiles a kernel, so it runs only when forced or chosen by autotuning.
    offers.add();
  }

  CudnnAttention(const Problem& problem, Planner& planner) {
    const Attention call(problem);
    auto attributes = vendor::fe::graph::SDPA_attributes().set_generate_stats(false).set_attn_scale(
        static_cast<float>(call.scale));
    if (problem.flag("causal") && call.queries > 1) attributes.set_causal_mask(true);
    const auto q = graph_.input("q", problem["q"]), k = graph_.input("k", problem["k"]),
               v = graph_.input("v", problem["v"]);
    graph_->set_io_data_type(vendor::frontend_type(call.dtype));
    graph_.output(graph_->sdpa(q, k, v, attributes)[0], "out", problem["out"]);
    graph_.build(problem, planner);
  }

  void run(const Context& context, const Call& call) const override { graph_.run(context, call); }

 private:
  vendor::FrontendGraph graph_;
};

const KernelOf<CudnnAttention> kernel({.name = "cudnn_frontend", .operators = "attention", .rank = 5});

}  // namespace
}  // namespace opsmith::attention
