// The portable kernels: every dtype and layout, on one CPU thread. They are simple on purpose.
#include "../buckets.h"
#include "../direct.h"
#include "opsmith/device/each.cuh"

namespace opsmith::sparse {
namespace {

template <class Direct>
class OnCpu : public Plan {
 public:
  void run(const Context& /*context*/, const Call& call) const override {
    visit_real(call["x"].dtype,
               [&]<class T>(std::type_identity<T>) { device::for_each_element_on_host<T>(Direct(call)); });
  }
};

/// hyb and ELL gain nothing here. They are offered so that a decomposition can be seen and tested without a
/// GPU.
void offer_spmm(const Problem& problem, Offers& offers) {
  offers.add();
  if (!offers.exhaustive()) return;
  const auto add = [&](const Storage& storage, double /*steps*/) { offers.add(config_of(storage)); };
  for_each_hyb(problem, add);
  for_each_ell(problem, add);
}

Plan* build_spmm(const Problem& problem, Planner& planner) {
  if (planner.config().text().empty()) return new OnCpu<DirectSpmm>;
  const Storage storage = storage_of(planner.config());
  return new Composed(problem, planner, {}, storage, {.piece = std::max(storage.widest, 4)});
}

const Kernel spmm({.name = "cpu", .operators = "spmm", .device = DeviceKind::cpu, .baseline = true},
                  offer_spmm, build_spmm, __FILE__, this_library());
const KernelOf<OnCpu<DirectSddmm>> sddmm(
    {.name = "cpu", .operators = "sddmm", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::sparse
