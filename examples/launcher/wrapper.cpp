#include <opsmith/kernel.h>
using namespace opsmith;

void launch_square(const float* x, float* y, int64_t count, Stream stream);

const Operator op("square", {input("x")}, [](const Problem& problem) { return Result{{problem["x"]}}; });

struct Square : Plan {
  explicit Square(const Problem& problem) {
    require(problem["x"].dtype == DType::float32, "it takes float32, not ", problem["x"].dtype);
    require(problem["x"].contiguous() && problem["out"].contiguous(), "x or out isn't contiguous");
  }
  void run(const Context& context, const Call& call) const override {
    launch_square(call["x"].as<float>(), call["out"].as<float>(), call["x"].numel(), context.stream);
  }
};
const KernelOf<Square> kernel({.name = "cuda", .operators = "square"});
