// The weight's gradient for a convolution of any shape. See ../implicit/parameters.h.
#include "../implicit/correlate.cuh"
#include "../implicit/correlate_plan.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/element.h"

namespace opsmith::conv::implicit {
namespace {

using Function = void (*)(Correlation);

template <class T, bool kSplit = false, int kColumns = 4>
Function function_for(int columns) {
  if constexpr (kColumns > 1) {
    if (columns < kColumns) return function_for<T, kSplit, kColumns - 1>(columns);
  }
  return implicit_grad_weight<Correlator<T, rows_for(kColumns, sizeof(T) == 4), kColumns, kSplit>>;
}

class ImplicitGradWeight : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) { offer_correlation_tilings(problem, offers); }

  ImplicitGradWeight(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))),
        schedule_(conv(), CorrelationTiling::from(planner.config(), conv())) {
    require(schedule_.fits(problem.gpu()), "a block needs ", schedule_.warps, " warps and ",
            schedule_.shared_bytes, " bytes of shared memory");
    const auto columns = static_cast<int>(planner.config()["columns"]);
    function_ = is_half(conv().dtype)
                    ? visit_half(conv().dtype, [&]<class T>(T) { return function_for<T>(columns); })
                : splits_floats(problem, conv()) ? function_for<float, true>(columns)
                                                 : function_for<float>(columns);
    if (schedule_.parts > 1)
      sums_ = PartialSums(conv().weight, conv().weight.strides, schedule_.parts, planner);
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), function_);
  }

 private:
  void launch(const Context& context, const Addresses& addresses) const override {
    Correlation p = schedule_.fixed;
    p.x.data = addresses.x;
    p.dy.data = addresses.y;
    p.out = schedule_.parts > 1 ? sums_.partials(context) : addresses.weight;
    device::launch(context,
                   {int64_t{p.slabs.value()} * schedule_.parts, schedule_.threads(),
                    static_cast<int>(schedule_.shared_bytes)},
                   function_, p);
    if (schedule_.parts > 1) sums_.run(context, addresses.weight);
  }

  CorrelationSchedule schedule_;
  Function function_;
  PartialSums sums_;
};

const KernelOf<ImplicitGradWeight> kernel({.name = "cuda.implicit",
                                           .operators = "conv_grad_weight",
                                           .rank = 1});

}  // namespace
}  // namespace opsmith::conv::implicit
