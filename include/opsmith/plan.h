#pragma once

#include "opsmith/config.h"
#include "opsmith/problem.h"

namespace opsmith {

struct Decision;

/// How to run one Problem. It is immutable, owns no device memory, and may run on several threads at once.
class Plan {
 public:
  virtual ~Plan() = default;
  /// Builds the formats of prepared arguments that `run` needs. It is called before each run.
  virtual void prepare(const Context& /*context*/, const Call& /*call*/) const {}
  /// Queues the work on `context.stream`. It never allocates, synchronises or searches.
  virtual void run(const Context& context, const Call& call) const = 0;
};

/// Another operator's plan, as one step of a composite plan.
class Child {
 public:
  Child() = default;
  Child(const Decision& decision, Scratch workspace) : decision_(&decision), workspace_(workspace) {}

  /// The arguments, outputs included, must have the layouts that were planned.
  void run(const Context& context, ArgumentList arguments) const;

 private:
  const Decision* decision_ = nullptr;
  Scratch workspace_;
};

/// A `__global__` function that `Planner::compile` made. Its code stays loaded until the process ends.
struct CompiledKernel {
  const void* handle = nullptr;  ///< a cudaKernel_t
  bool has_pdl_wait = false;     ///< whether it may start before the previous kernel has ended
};

/// Given to a Plan's constructor, which states through it what the plan needs and promises.
class Planner {
 public:
  virtual ~Planner() = default;

  virtual const Context& context() const = 0;
  /// The kernel whose plan is being built.
  virtual const Kernel& kernel() const = 0;
  /// The configuration to build: one that the kernel offered, now or when it was tuned.
  virtual const Config& config() const = 0;

  /// Adds to the plan's workspace. The part is aligned as the Allocator's memory is.
  virtual Scratch reserve(int64_t bytes) = 0;
  /// Plans a call of another operator, whose workspace becomes part of this plan's and which inherits its
  /// precision and determinism. Tensors are given as Layouts, outputs too. `kernel` narrows the choice.
  virtual Child child(const char* op, ArgumentList arguments, const char* kernel = "") = 0;
  /// Compiles CUDA source with NVRTC for the context's GPU, unless the cache has it, and gives the kernel
  /// that `name` names, such as "scale<float>". `options` are NVRTC's, separated by spaces. Under graph
  /// capture nothing is compiled: a kernel that isn't loaded yet is an Error that asks for a warm-up.
  CompiledKernel compile(const char* source, const char* name, const char* options = "") const;

  /// States that two runs may differ in their bits.
  virtual void nondeterministic() = 0;
  virtual void uses_tensor_cores() = 0;
  /// Adds a line for `explain`.
  template <class... Parts>
  void note(const Parts&... parts) {
    add_note(Text(parts...));
  }

 private:
  virtual void add_note(const Text& note) = 0;
};

}  // namespace opsmith
