// The portable kernel: every dtype and layout, on one CPU thread. It is simple on purpose.
#include "../direct.h"

namespace opsmith::conv {
namespace {

class CpuConv : public Plan {
 public:
  explicit CpuConv(const Problem& problem) : conv_(problem) {}

  void run(const Context& /*context*/, const Call& call) const override {
    const Direct direct(conv_, call);
    visit_factor(conv_.dtype, [&]<class T>(std::type_identity<T>) {
      for (int64_t i = 0; i < direct.elements(); ++i) {
        const Coordinate place = direct.place(i);
        direct.finish<T>(place, direct.sum<T>(place));
      }
    });
  }

 private:
  Convolution conv_;
};

const KernelOf<CpuConv> kernel(
    {.name = "cpu", .operators = kAllOperators, .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::conv
