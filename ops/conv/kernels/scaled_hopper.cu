// A 1×1 convolution with an affine step, as the Hopper GEMM with that step in its epilogue.
#include "../staging.h"
#include "opsmith/cuda/hopper_plan.h"
#include "opsmith/registry.h"

namespace opsmith::conv {
namespace {

struct ScaleColumns : device::BeforeActivation {
  __device__ float operator()(float sum, int /*row*/, int column) const {
    return Affine<float>::load(affine, channels, column)(sum);
  }

  const float* affine;
  int64_t channels;
};

const device::HopperKernel kShapes[] = {
    device::hopper_kernel<device::HalfMath, 64, 256, ScaleColumns>(),
    device::hopper_kernel<device::HalfMath, 64, 128, ScaleColumns>(),
    device::hopper_kernel<device::HalfMath, 64, 64, ScaleColumns>(),
};
const device::HopperKernels kKernels{kShapes, std::extent_v<decltype(kShapes)>, true};

constexpr Needs kNeeds{Format::channels_last, Format::channels_last, Format::channels_last, kMaxAlignment,
                       Needs::Fuses::with_packed_residual};

/// The call of `linear` that gives the sums of a convolution which meets `kNeeds`, with its activation
/// and residual.
Call product_of(const Convolution& conv, const Addresses& at) {
  static const Operator& linear = Registry::global().find("linear");
  const auto matrix = [&](const Operand& tensor, void* data) {
    const int64_t channels = tensor.shape[1];
    return TensorView(Layout(tensor.dtype, tensor.device, {tensor.numel() / channels, channels}), data);
  };
  return Call(linear,
              {{"x", matrix(conv.x, at.x)},
               {"weight", matrix(conv.weight, at.weight)},
               {"activation", conv.activation == Activation::none ? nullptr : name_of(conv.activation)},
               {"residual", conv.residual ? matrix(conv.y, const_cast<void*>(at.residual)) : Value()},
               {"out", matrix(conv.y, at.y)}});
}

Problem product_problem(const Convolution& conv) {
  Problem product(product_of(conv, {}));
  product.complete();
  return product;
}

struct ScaledGemm : device::HopperPlan {
  using HopperPlan::HopperPlan;
  using HopperPlan::run_with;
};

class ScaledPointwise : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    conv.require_terms();
    require(is_half(conv.dtype), "dtype is ", conv.dtype, ", not float16 or bfloat16");
    const Convolution inner = kNeeds.inner(conv, problem);
    require(bool{inner.affine}, "the residual isn't laid out as a channels-last result");
    require(conv.groups == 1, "groups is ", conv.groups, ", not 1");
    for (const Axis& axis : {conv.depth, conv.height, conv.width}) {
      require(axis.taps == 1 && axis.stride == 1 && axis.padding_after == 0,
              "it takes only a 1×1 filter at stride 1, without padding");
    }
    RelayedOffers fixed(offers, [&](const Config& config, Cost cost) {
      cost.model = "hopper.scaled";
      offers.add(config, kNeeds.with_passes(cost, conv, problem));
    });
    ScaledGemm::offer(product_problem(inner), fixed, kKernels);
  }

  ScaledPointwise(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, kNeeds), gemm_(product_problem(conv()), planner, kKernels) {}

 private:
  void launch(const Context& context, const Addresses& at) const override {
    const ScaleColumns functor{{}, static_cast<const float*>(at.affine), conv().out_channels};
    gemm_.run_with(context, product_of(conv(), at), &functor);
  }

  ScaledGemm gemm_;
};

const KernelOf<ScaledPointwise> kernel({.name = "cute.hopper", .operators = "_scaled_conv"});

}  // namespace
}  // namespace opsmith::conv
