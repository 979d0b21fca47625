// A layer that is gated or saves its sums, as plain layers and then an activation pass.
#include "../estimate.h"
#include "opsmith/cuda/for_each.h"

namespace opsmith {
namespace {

struct ActivateJob {
  static constexpr int kBytes = 16;  ///< for each thread

  const void* sums;
  const void* up_sums;
  void* out;
  Activation activation;
  int64_t count;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t index) const {
    using A = Accumulator<T>;
    constexpr int kWidth = kBytes / sizeof(T);
    using Chunk = device::Vector<T, kWidth>;
    const auto result = [&](T sum, T up) {
      const A opened = activate(activation, static_cast<A>(sum));
      return static_cast<T>(up_sums ? opened * static_cast<A>(up) : opened);
    };
    const auto* first = static_cast<const T*>(sums);
    const auto* second = static_cast<const T*>(up_sums ? up_sums : sums);
    if ((index + 1) * kWidth > count) {
      for (int64_t i = index * kWidth; i < count; ++i) static_cast<T*>(out)[i] = result(first[i], second[i]);
      return;
    }
    Chunk chunk = reinterpret_cast<const Chunk*>(first)[index];
    const Chunk up = reinterpret_cast<const Chunk*>(second)[index];
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kWidth; ++i) chunk.values[i] = result(chunk.values[i], up.values[i]);
    static_cast<Chunk*>(out)[index] = chunk;
  }
};

class TwoPasses : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.saves() || (gemm.up && problem.device().is_cuda()),
            "it is for calls that save their sums");
    require(is_floating(gemm.a.dtype), "x has dtype ", gemm.a.dtype, ", which has no activation");
    for (const char* name : {"out", "sums", "up_sums"}) {
      require(!problem.has(name) ||
                  (problem[name].contiguous() && problem[name].alignment == ActivateJob::kBytes),
              name, " isn't contiguous and aligned to 16 bytes");
    }
    if (!problem.device().is_cuda()) return offers.add({}, Offers::kNoEstimate);
    const int alignment = std::min(gemm.a.row_alignment(), gemm.b.row_alignment());
    const double layers =
        estimate::vendor(problem, gemm, alignment) + (gemm.up ? estimate::kLaunchSeconds : 0);
    offers.add({}, layers + estimate::pass(static_cast<double>(problem["out"].bytes()) * (gemm.up ? 3 : 2)));
  }

  TwoPasses(const Problem& problem, Planner& planner) : activation_(activation_of(problem)) {
    const Layout& out = problem["out"];
    if (!problem.has("sums")) up_sums_ = planner.reserve(out.bytes());
    for_each_layer(problem, out, out, [&](int which, ArgumentList arguments) {
      layers_[which] = planner.child("linear", arguments);
    });
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView& out = call["out"];
    // A call that doesn't keep its sums has the gate's activated in place.
    const bool keeps = call.has("sums");
    const TensorView sums(out, keeps ? call["sums"].data : out.data);
    void* const kept_up = call.has("up_sums") ? call["up_sums"].data : nullptr;
    const TensorView up_sums(out, keeps ? kept_up : context.scratch(up_sums_));
    for_each_layer(call, sums, up_sums,
                   [&](int which, ArgumentList arguments) { layers_[which].run(context, arguments); });
    const ActivateJob job{sums.data,   up_sums.data, out.data,
                          activation_, out.numel(),  ceil_div(out.bytes(), ActivateJob::kBytes)};
    visit_real(out.dtype, [&]<class T>(std::type_identity<T>) { device::for_each_element<T>(context, job); });
  }

 private:
  /// With the arguments of `linear`, to plan it or to run it.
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

  Activation activation_;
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
