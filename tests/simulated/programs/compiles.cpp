// An operator whose plan compiles the source in the environment. Each `serial` gets a new plan.
#include <opsmith/cuda/launch.h>
#include <opsmith/kernel.h>

#include <cstdlib>

using namespace opsmith;

const Operator op("compiles", {input("x"), integer("serial")},
                  [](const Problem& p) { return Result{{p["x"]}}; });

struct Compiles : Plan {
  Compiles(const Problem&, Planner& planner)
      : kernel(planner.compile(std::getenv("TEST_SOURCE"), std::getenv("TEST_NAME"),
                               std::getenv("TEST_OPTIONS"))) {}

  void run(const Context& context, const Call& call) const override {
    device::launch(context, {1, 1}, kernel, call["out"].data);
  }

  CompiledKernel kernel;
};
const KernelOf<Compiles> on_gpu({.name = "cuda", .operators = "compiles"});
const KernelOf<Compiles> on_cpu({.name = "cpu", .operators = "compiles", .device = DeviceKind::cpu});
