// The portable kernels: every dtype and layout, on one CPU thread.
#include "../direct.h"
#include "opsmith/device/each.cuh"

namespace opsmith::attention {
namespace {

template <class Job>
void run_rows(DType dtype, const Job& job) {
  visit_real(dtype, [&]<class T>(std::type_identity<T>) { device::for_each_row_on_host<T>(job); });
}

struct Softmax : Plan {
  void run(const Context& /*context*/, const Call& call) const override {
    run_rows(call["out"].dtype, sparse::DirectSoftmax(call));
  }
};

struct Forward : Plan {
  void run(const Context& context, const Call& call) const override {
    run_rows(call["q"].dtype, DirectAttention(context, call));
  }
};

struct Backward : DirectBackward {
  void run(const Context& context, const Call& call) const override {
    run_rows(call["q"].dtype, DirectGradients<false>(context, call));
    run_rows(call["q"].dtype, DirectGradients<true>(context, call));
  }
};

const KernelOf<Softmax> softmax(
    {.name = "cpu", .operators = "sparse_softmax", .device = DeviceKind::cpu, .baseline = true});
const KernelOf<Forward> forward(
    {.name = "cpu", .operators = kForward, .device = DeviceKind::cpu, .baseline = true, .saves = true});
const KernelOf<Backward> backward(
    {.name = "cpu", .operators = kBackward, .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::attention
