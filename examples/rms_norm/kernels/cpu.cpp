#include <opsmith/element.h>
#include <opsmith/kernel.h>

#include <cmath>

using namespace opsmith;

namespace {

struct OnCpu : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    for (const char* name : {"x", "weight", "out"})
      require(problem[name].contiguous(), name, " isn't contiguous");
    offers.add();
  }

  void run(const Context&, const Call& call) const override {
    const TensorView &x = call["x"], &weight = call["weight"], &out = call["out"];
    const int64_t width = x.shape[-1];
    for (int64_t row = 0; row < x.numel(); row += width) {
      const auto element = [&](int64_t i) -> double { return load_as<float>(x.data, x.dtype, row + i); };
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += element(i) * element(i);
      const double scale = 1 / std::sqrt(squares / width + call.real("eps"));
      for (int64_t i = 0; i < width; ++i) {
        store_as<float>(out.data, x.dtype, row + i,
                        element(i) * scale * load_as<float>(weight.data, x.dtype, i));
      }
    }
  }
};

const KernelOf<OnCpu> kernel({.name = "cpu", .operators = "rms_norm", .device = DeviceKind::cpu});

}  // namespace
