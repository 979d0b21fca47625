// An operator too simple to get wrong, out = 2x, for kernels that get everything around it wrong.
#pragma once

#include <opsmith/kernel.h>

struct Arrays {
  float* x;
  float* out;
  float* workspace;  ///< as long as the others
  int64_t count;
  opsmith::Stream stream;
};

inline opsmith::Result describe_twice(const opsmith::Problem& problem) {
  const opsmith::Layout& x = problem["x"];
  return {.outputs = {opsmith::Layout(x.dtype, x.device, x.shape)}};
}

template <void (*Body)(const Arrays&)>
class Twice : public opsmith::Plan {
 public:
  Twice(const opsmith::Problem& problem, opsmith::Planner& planner)
      : workspace_(planner.reserve(problem["x"].bytes())) {
    opsmith::require(problem["x"].contiguous(), "x is strided");
  }

  void run(const opsmith::Context& context, const opsmith::Call& call) const override {
    Body({call["x"].as<float>(), call["out"].as<float>(), context.scratch<float>(workspace_),
          call["x"].numel(), context.stream});
  }

 private:
  opsmith::Scratch workspace_;
};
