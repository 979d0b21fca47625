// The definition, on the host or a GPU. It is slow, but it takes every call.
#include "../grouped.h"
#include "opsmith/device/each.cuh"

namespace opsmith::grouped {
namespace {

struct Job {
  GemmCall call;
  Offsets offsets;
  bool splits_terms;
  int64_t elements;

  template <class A>
  OPSMITH_HOST_DEVICE void compute(int64_t index) const {
    const int64_t row = index / call.n % call.m;
    const int64_t column = index % call.n;
    int64_t group = index / call.n / call.m;
    int64_t begin = 0;
    int64_t end = call.k;
    if (splits_terms) {
      for (int64_t earlier = 0; earlier < group; ++earlier)
        begin = offsets[earlier] > begin ? offsets[earlier] : begin;
      end = offsets[group];
    } else {
      while (group < offsets.groups && offsets[group] <= row) ++group;
      if (group == offsets.groups) end = 0;
    }
    double sum = 0;
    for (int64_t k = begin; k < end; ++k)
      sum += static_cast<double>(call.a.load<A>({}, row, k)) * call.b.load<A>({0, group}, k, column);
    store_as(call.out.data, call.out.dtype, call.out.offset({0, group}, row, column), static_cast<A>(sum));
  }
};

class Direct : public Plan {
 public:
  explicit Direct(const Problem& problem) : grouped_(problem) {}

  void run(const Context& context, const Call& call) const override {
    const Job job{grouped_.bind(call), grouped_.offsets(call), grouped_.splits_terms, call["out"].numel()};
    if (grouped_.a.dtype == DType::float64) return device::for_each_element<double>(context, job);
    device::for_each_element<float>(context, job);
  }

 private:
  Grouped grouped_;
};

const KernelOf<Direct> on_gpu(
    {.name = "cuda.direct", .operators = kOperators, .rank = 100, .baseline = true});
const KernelOf<Direct> on_cpu(
    {.name = "cpu", .operators = kOperators, .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::grouped
