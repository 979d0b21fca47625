// The tests make slow and wrong versions of this operator by editing its two constants.
#include <opsmith/kernel.h>

#include <ctime>

using namespace opsmith;

namespace {

constexpr long kDelayNanoseconds = 0;
constexpr float kFactor = -1;

Result describe(const Problem& problem) {
  const Layout& x = problem["x"];
  return {.outputs = {Layout(x.dtype, x.device, x.shape)}, .flops = static_cast<double>(x.numel())};
}
const Operator op("bench_negate", {input("x")}, describe);

struct Negate : Plan {
  static void offer(const Problem& /*problem*/, Offers& offers) { offers.add(); }

  void run(const Context& /*context*/, const Call& call) const override {
    const timespec delay{.tv_sec = 0, .tv_nsec = kDelayNanoseconds};
    if (delay.tv_nsec > 0) nanosleep(&delay, nullptr);
    const auto* x = static_cast<const float*>(call["x"].data);
    auto* out = static_cast<float*>(call["out"].data);
    for (int64_t i = 0; i < call["x"].numel(); ++i) out[i] = kFactor * x[i];
  }
};
const KernelOf<Negate> kernel({.name = "cpu", .operators = "bench_negate", .device = DeviceKind::cpu});

}  // namespace
