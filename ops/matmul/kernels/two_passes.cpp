// A layer that is gated or saves its pre-activations, as plain layers and then an epilogue pass.
#include "../../common/epilogue.h"
#include "../estimate.h"

namespace opsmith {
namespace {

class TwoPasses : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.saves() || (gemm.up && problem.device().is_cuda()),
            "it is for calls that save their sums");
    require(is_floating(gemm.a.dtype), "x has dtype ", gemm.a.dtype, ", which has no activation");
    for (const char* name : {"out", "sums", "up_sums"}) {
      require(!problem.has(name) || (problem[name].contiguous() && problem[name].alignment == kMaxAlignment),
              name, " isn't contiguous and aligned to 16 bytes");
    }
    if (!problem.device().is_cuda()) return offers.add({}, Offers::kNoEstimate);
    const auto aligned = [](const Matrix& x) {
      return (prefers_rows(x) ? x : x.transposed()).row_alignment();
    };
    Cost cost = estimate::vendor(problem, gemm, std::min(aligned(gemm.a), aligned(gemm.b)));
    cost.passes += bool{gemm.up};
    offers.add({}, cost.add_pass(static_cast<double>(problem["out"].bytes()) * (gemm.up ? 3 : 2)).seconds());
  }

  TwoPasses(const Problem& problem, Planner& planner)
      : epilogue_(problem["out"], problem["out"], activation_of(problem)) {
    const Layout& out = problem["out"];
    if (!problem.has("sums")) up_sums_ = planner.reserve(out.bytes());
    for_each_layer(problem, out, out, [&](int which, ArgumentList arguments) {
      layers_[which] = planner.child("linear", arguments);
    });
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView& out = call["out"];
    // A call that saves nothing writes the gate's pre-activations to `out`, and activates them in place.
    const bool keeps = call.has("sums");
    const TensorView sums(out, keeps ? call["sums"].data : out.data);
    void* const kept_up = call.has("up_sums") ? call["up_sums"].data : nullptr;
    const TensorView up_sums(out, keeps ? kept_up : context.scratch(up_sums_));
    for_each_layer(call, sums, up_sums,
                   [&](int which, ArgumentList arguments) { layers_[which].run(context, arguments); });
    epilogue_.run(context, {out.data, sums.data, up_sums.data});
  }

 private:
  /// Passes `use` the arguments of each `linear`, to plan it or to run it.
  template <class Given, class Use>
  static void for_each_layer(const Given& given, const Value& sums, const Value& up_sums, const Use& use) {
    const Value bias = given.has("bias") ? given["bias"] : Value();
    const bool gated = given.has("up_weight");
    use(0, {{"x", given["x"]},
            {"weight", given[gated ? "gate_weight" : "weight"]},
            {"bias", bias},
            {"out", sums}});
    if (gated) use(1, {{"x", given["x"]}, {"weight", given["up_weight"]}, {"out", up_sums}});
  }

  EpiloguePass epilogue_;
  Child layers_[2];
  Scratch up_sums_;
};

const KernelOf<TwoPasses> on_gpu({.name = "cuda.two_passes",
                                  .operators = "linear gated_linear",
                                  .saves = true});
const KernelOf<TwoPasses> on_cpu(
    {.name = "cpu.two_passes", .operators = "linear gated_linear", .device = DeviceKind::cpu, .saves = true});

}  // namespace
}  // namespace opsmith
