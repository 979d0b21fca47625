// The definition, on a GPU. It is slow, but it takes every call.
#include "../grouped.h"
#include "opsmith/device/each.cuh"

namespace opsmith::grouped {
namespace {

struct Job {
  GroupedCall call;
  int64_t elements;

  template <class A>
  OPSMITH_HOST_DEVICE void compute(int64_t index) const {
    const GemmCall& gemm = call.gemm;
    const int64_t row = index / gemm.n % gemm.m;
    const int64_t column = index % gemm.n;
    const int64_t group = call.splits_terms ? index / gemm.n / gemm.m : call.offsets.group_of(row);
    const int64_t end = call.splits_terms ? call.offsets[group] : call.offsets.is_rest(group) ? 0 : gemm.k;
    double sum = 0;
    double up = 0;
    for (int64_t k = call.splits_terms ? call.begin_of(group) : 0; k < end; ++k) {
      const double left = call.left<A>(row, k);
      sum += left * call.right<A>(gemm.b, group, k, column);
      if (gemm.gated) up += left * call.right<A>(gemm.up, group, k, column);
    }
    call.finish<A>(group, row, column, sum, up);
  }
};

class Direct : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    Grouped(problem).require_groups_or_blocks();
    offers.add();
  }

  explicit Direct(const Problem& problem) : grouped_(problem) {}

  void run(const Context& context, const Call& call) const override {
    for (int64_t slice = 0; slice < grouped_.slices(); ++slice) {
      const Job job{grouped_.bind(call, slice), call["out"].numel() / grouped_.slices()};
      grouped_.a.dtype == DType::float64 ? device::for_each_element<double>(context, job)
                                         : device::for_each_element<float>(context, job);
    }
  }

 private:
  Grouped grouped_;
};

const KernelOf<Direct> kernel(
    {.name = "cuda.direct",
     .operators = "grouped_matmul _grouped_sums _gated_grouped_matmul scaled_matmul",
     .rank = 100,
     .baseline = true});

}  // namespace
}  // namespace opsmith::grouped
