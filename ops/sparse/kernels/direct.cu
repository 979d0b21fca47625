// The general GPU kernels. They take every call, need no format, and are the tuner's reference.
#include "../direct.h"
#include "opsmith/device/each.cuh"

namespace opsmith::sparse {
namespace {

template <class Direct>
class OnGpu : public Plan {
 public:
  void run(const Context& context, const Call& call) const override {
    visit_real(call["x"].dtype,
               [&]<class T>(std::type_identity<T>) { device::for_each_element<T>(context, Direct(call)); });
  }
};

const KernelOf<OnGpu<DirectSpmm>> spmm(
    {.name = "cuda.direct", .operators = "spmm", .rank = 100, .baseline = true});
const KernelOf<OnGpu<DirectSddmm>> sddmm(
    {.name = "cuda.direct", .operators = "sddmm", .rank = 100, .baseline = true});

}  // namespace
}  // namespace opsmith::sparse
