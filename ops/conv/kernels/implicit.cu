// A convolution of any shape, or its input's gradient, with any epilogue. See ../implicit/parameters.h.
#include "../implicit/filter.cuh"
#include "../implicit/filter_plan.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/element.h"

namespace opsmith::conv::implicit {
namespace {

struct Kernels {
  void (*filter)(Filtering);
  void (*pack)(Filtering, int);
};

template <class T, bool kSplit = false>
Kernels kernels_for(int columns) {
  if (columns == 0) return {implicit_conv<ChannelWorker<T>>, nullptr};
  constexpr decltype(Kernels::filter) kFilters[] = {
      implicit_conv<GroupWorker<T, 1, kSplit>>, implicit_conv<GroupWorker<T, 2, kSplit>>,
      implicit_conv<GroupWorker<T, 3, kSplit>>, implicit_conv<GroupWorker<T, 4, kSplit>>};
  return {kFilters[columns - 1], pack_weight<GroupWorker<T, 1>>};
}

class ImplicitConv : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) { offer_filter_tilings(problem, offers); }

  ImplicitConv(const Problem& problem, Planner& planner)
      : StagedPlan(problem, planner, needs_of(Convolution(problem))),
        tiling_(FilterTiling::from(planner.config(), conv())),
        schedule_(problem, conv(), tiling_) {
    require(schedule_.shared_bytes <= problem.gpu().shared_memory_per_block &&
                schedule_.packed_pieces() <= INT32_MAX,
            "a block needs ", schedule_.shared_bytes, " bytes of shared memory");
    const int columns = tiling_.columns;
    kernels_ = is_half(conv().dtype)
                   ? visit_half(conv().dtype, [&]<class T>(T) { return kernels_for<T>(columns); })
               : splits_floats(problem, conv()) ? kernels_for<float, true>(columns)
                                                : kernels_for<float>(columns);
    if (tiling_.packs && kernels_.pack) {
      packed_ = planner.reserve(schedule_.packed_pieces() * sizeof(uint2));
      planner.note("a first pass packs the weight");
    }
    if (columns > 0) planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernels_.filter);
  }

 private:
  void launch(const Context& context, const Addresses& addresses) const override {
    const bool forward = conv().direction == Direction::forward;
    Filtering p = schedule_.fixed;
    p.source.data = forward ? addresses.x : addresses.y;
    p.target.data = forward ? addresses.y : addresses.x;
    p.weight = addresses.weight;
    p.bias = addresses.bias;
    p.affine = static_cast<const float*>(addresses.affine);
    p.residual = addresses.residual;
    if (packed_.bytes > 0) {
      p.packed = context.scratch<uint2>(packed_);
      const auto units = static_cast<int>(schedule_.packed_pieces());
      device::launch(context, {ceil_div(units, kThreads), kThreads}, kernels_.pack, p, units);
    }
    device::launch(context, {schedule_.blocks, kThreads, static_cast<int>(schedule_.shared_bytes)},
                   kernels_.filter, p);
  }

  FilterTiling tiling_;
  FilterSchedule schedule_;
  Kernels kernels_{};
  Scratch packed_;
};

const KernelOf<ImplicitConv> kernel({.name = "cuda.implicit",
                                     .operators = "conv _scaled_conv conv_grad_input",
                                     .rank = 1});

}  // namespace
}  // namespace opsmith::conv::implicit
