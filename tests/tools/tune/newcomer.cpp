// A faster kernel for contest.cu's operator, from another source.
#include <opsmith/kernel.h>

namespace {

using namespace opsmith;

struct Newcomer : Plan {
  void run(const Context& /*context*/, const Call& call) const override {
    const TensorView& x = call["x"];
    for (int64_t row = 0; row < x.shape[0]; ++row) {
      float sum = call["c"].as<float>()[row];
      for (int64_t i = 0; i < x.shape[1]; ++i) sum += x.as<float>()[row * x.shape[1] + i];
      call["out"].as<float>()[row] = sum;
    }
  }
};
const KernelOf<Newcomer> kernel({.name = "newcomer", .operators = "contest", .device = DeviceKind::cpu});

}  // namespace
