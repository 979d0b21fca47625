// The portable kernels: every dtype and layout, on one CPU thread.
#include "../direct.h"
#include "opsmith/device/each.cuh"

namespace opsmith::sparse {
namespace {

template <class Direct>
class RowsOnCpu : public Plan {
 public:
  void run(const Context& /*context*/, const Call& call) const override {
    visit_real(call["out"].dtype,
               [&]<class T>(std::type_identity<T>) { device::for_each_row_on_host<T>(Direct(call)); });
  }
};

const KernelOf<RowsOnCpu<DirectSoftmax>> softmax(
    {.name = "cpu", .operators = "sparse_softmax", .device = DeviceKind::cpu, .baseline = true});
const KernelOf<RowsOnCpu<DirectAttention>> attention(
    {.name = "cpu", .operators = "sparse_attention", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::sparse
