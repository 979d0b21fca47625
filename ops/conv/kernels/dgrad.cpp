// A transposed convolution as a child `conv_grad_input` plan, and then a pass for any epilogue.
#include "../passes.h"

namespace opsmith::conv {
namespace {

/// With the arguments of `conv_grad_input`, to plan it or to run it.
template <class Given, class Use>
auto with_arguments(const Given& given, const Value& sums, const Use& use) {
  return use({{"input_shape", given["out"].shape},
              {"weight", given["weight"]},
              {"grad_output", given["x"]},
              {"stride", given.integers("stride")},
              {"padding", given.integers("padding")},
              {"dilation", given.integers("dilation")},
              {"groups", given.integer("groups")},
              {"out", sums}});
}

class Dgrad : public Plan {
 public:
  Dgrad(const Problem& problem, Planner& planner) : conv_(problem), sums_(problem["out"]) {
    for (const Axis& axis : {conv_.depth, conv_.height, conv_.width}) {
      const int64_t spare = axis.in + 2 * axis.padding - axis.dilation * (axis.taps - 1) - 1;
      require(spare / axis.stride + 1 == axis.out, "output_padding isn't less than the stride");
    }
    const bool overwrites = problem.is_output_too("residual");
    if (overwrites) {
      sums_ = Layout(sums_.dtype, sums_.device, sums_.shape);
      scratch_ = planner.reserve(sums_.bytes());
    }
    child_ = with_arguments(problem, sums_,
                            [&](ArgumentList given) { return planner.child("conv_grad_input", given); });
    if (conv_.has_epilogue())
      epilogue_ = Epilogue(conv_, overwrites ? conv_.x.packed(Format::channels_first) : conv_.x, true);
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView sums(sums_, scratch_.bytes ? context.scratch(scratch_) : call["out"].data);
    with_arguments(call, sums, [&](ArgumentList given) { child_.run(context, given); });
    if (conv_.has_epilogue()) epilogue_.run(context, call, sums.data);
  }

 private:
  Convolution conv_;
  Layout sums_;
  Scratch scratch_;  ///< holds the sums if `out` is the residual
  Child child_;
  Epilogue epilogue_;
};

const KernelOf<Dgrad> on_gpu({.name = "cuda.dgrad", .operators = "conv_transpose"});
const KernelOf<Dgrad> on_cpu(
    {.name = "cpu.dgrad", .operators = "conv_transpose", .device = DeviceKind::cpu, .rank = 1});

}  // namespace
}  // namespace opsmith::conv
