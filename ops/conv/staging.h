// Lets a kernel that needs particular layouts, and fuses little, serve any call.
#pragma once

#include "passes.h"

namespace opsmith::conv {

/// One of a call's tensors as a kernel needs it: where it is, or else as a copy in the workspace.
class Staged {
 public:
  Staged() = default;
  explicit Staged(const Operand& given) : argument_(given.argument) {}
  Staged(const Operand& given, const Layout& copy, bool is_result, Planner& planner);

  bool is_copy() const { return scratch_.bytes > 0; }
  /// The address for the kernel. An input is copied there first.
  void* open(const Context& context, const Call& call) const;
  /// Copies a result to its place.
  void close(const Context& context, const Call& call) const;

 private:
  const char* argument_ = nullptr;
  bool is_result_ = false;
  Scratch scratch_;
  StridedCopy copy_;
};

/// What a kernel asks of a call.
struct Needs {
  /// The format in which each tensor must be packed; `either` takes any strides.
  Format x = Format::either;
  Format weight = Format::either;
  Format y = Format::either;
  int alignment = 1;  ///< of the packed tensors
  /// A kernel that fuses a bias also fuses the affine step that may take its place. The second kind
  /// fuses everything unless a residual is laid out otherwise than y must be, and then only a bias and a
  /// ReLU.
  enum class Fuses : uint8_t { nothing, with_packed_residual, everything } fuses = Fuses::nothing;

  /// The convolution that the kernel itself runs: on the copies, and with only the epilogue that it fuses.
  Convolution inner(const Convolution& conv, const Problem& problem) const;
  /// A kernel's cost, with the passes around it.
  Cost with_passes(Cost cost, const Convolution& conv, const Problem& problem) const;
};

/// Hands each offer to `relay(config, cost)`, which may pass it on to `outer`.
template <class Relay>
class RelayedOffers : public Offers {
 public:
  RelayedOffers(Offers& outer, Relay relay) : outer_(outer), relay_(relay) {}
  const Context& context() const override { return outer_.context(); }
  const Kernel& kernel() const override { return outer_.kernel(); }
  bool exhaustive() const override { return outer_.exhaustive(); }
  void add(const Config& config, double /*seconds*/) override { relay_(config, Cost()); }
  void add(const Config& config, const Cost& cost) override { relay_(config, cost); }

 private:
  Offers& outer_;
  Relay relay_;
};

/// The addresses of an inner convolution's operands.
struct Addresses {
  void* x;
  void* weight;
  void* y;
  const void* bias;
  const void* affine;
  const void* residual;
};

/// A plan that copies the tensors that don't meet its kernel's needs, and finishes the epilogue in one pass.
class StagedPlan : public Plan {
 public:
  void run(const Context& context, const Call& call) const final;

 protected:
  StagedPlan(const Problem& problem, Planner& planner, const Needs& needs);

  const Convolution& conv() const { return inner_; }
  virtual void launch(const Context& context, const Addresses& addresses) const = 0;

 private:
  Convolution outer_;
  Convolution inner_;
  Staged x_, weight_, y_;
  bool has_pass_;
  Epilogue epilogue_;
};

}  // namespace opsmith::conv
