// All that an operator's source file needs. It includes no standard container, so it builds quickly.
#pragma once

#include "opsmith/cost.h"
#include "opsmith/operator.h"
#include "opsmith/plan.h"
#include "opsmith/prepared.h"

namespace opsmith {

/// Collects the configurations that a kernel offers for one Problem.
class Offers {
 public:
  static constexpr double kNoEstimate = 1e30;

  virtual ~Offers() = default;
  virtual const Context& context() const = 0;
  /// The kernel that is being asked.
  virtual const Kernel& kernel() const = 0;
  /// Whether candidates will be raced or listed. If not, a kernel with a costly search may offer only its
  /// best guess.
  virtual bool exhaustive() const = 0;
  /// Untuned, the lowest estimate runs; ties go to the kernel's rank, its name, then the order of offering.
  virtual void add(const Config& config = {}, double estimated_seconds = kNoEstimate) = 0;
  /// The same, with the estimate that the model of the GPU gives.
  virtual void add(const Config& config, const Cost& cost) = 0;
};

struct KernelInfo {
  const char* name;       ///< "family" or "family.variant"
  const char* operators;  ///< the names of those that it implements, separated by spaces
  DeviceKind device = DeviceKind::cuda;
  int rank = 0;                 ///< among equal estimates, the lowest rank runs
  int version = 1;              ///< raise it to retire the kernel's stored tuning results
  bool baseline = false;        ///< simple and general: the tuner checks other kernels against it
  bool saves = false;           ///< it writes the `saved_for_backward` outputs that a call asks for
  const void* state = nullptr;  ///< lets one Plan class serve several kernels, such as generated ones
};

/// An implementation of one or more operators.
class Kernel {
 public:
  /// Adds configurations, or declines by throwing Unsupported (see `require`).
  using Offer = void (*)(const Problem&, Offers&);
  /// Returns a new Plan. It may still decline.
  using Build = Plan* (*)(const Problem&, Planner&);

  Kernel(const KernelInfo& info, Offer offer, Build build, const char* file, Library& library)
      : info(info), offer(offer), build(build), file(file), next_in_library(library.kernels) {
    library.kernels = this;
  }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  const KernelInfo info;
  const Offer offer;
  const Build build;
  const char* const file;
  const Kernel* const next_in_library;
};

/// Defined at namespace scope, this registers the kernel whose plans are `P`, a Plan that may have
/// - `static void offer(const Problem&, Offers&)`; without it, the kernel offers one empty configuration;
/// - a constructor from `(const Problem&, Planner&)`, from `(const Problem&)`, or from nothing.
template <class P>
class KernelOf : public Kernel {
 public:
  explicit KernelOf(const KernelInfo& info, const char* file = __builtin_FILE(),
                    Library& library = this_library())
      : Kernel(info, offer_of, build_of, file, library) {}

 private:
  static void offer_of(const Problem& problem, Offers& offers) {
    if constexpr (requires { P::offer(problem, offers); }) {
      P::offer(problem, offers);
    } else {
      offers.add();
    }
  }

  static Plan* build_of(const Problem& problem, Planner& planner) {
    if constexpr (std::is_constructible_v<P, const Problem&, Planner&>) {
      return new P(problem, planner);
    } else if constexpr (std::is_constructible_v<P, const Problem&>) {
      return new P(problem);
    } else {
      return new P();
    }
  }
};

}  // namespace opsmith
