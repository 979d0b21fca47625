#include <algorithm>

#include "core/words.h"
#include "cuda/device.h"
#include "cuda/loadable.h"
#include "dispatch/selector.h"
#include "opsmith/dispatcher.h"
#include "opsmith/registry.h"
#include "opsmith/speeds.h"

namespace opsmith {
namespace {

/// What cuBLAS's bytes and arithmetic alone take, with no fitted factor.
double least_seconds(const Cost& cost) {
  if (!std::string_view(cost.model).starts_with("cublas")) return 0;
  return std::max(Cost{.bytes = cost.bytes}.seconds(), Cost{.math_clocks = cost.math_clocks}.seconds());
}

constexpr int kOldestCapability = 80;
/// A configuration with this setting is right only for finite operands, so it runs only when asked for.
constexpr const char* kFiniteOnly = "finite";

class Collector final : public Offers {
 public:
  Collector(const Context& context, const Kernel& kernel, const Config& wanted, bool exhaustive)
      : context_(context), kernel_(kernel), wanted_(wanted), exhaustive_(exhaustive) {}

  const Context& context() const override { return context_; }
  const Kernel& kernel() const override { return kernel_; }
  bool exhaustive() const override { return exhaustive_ || !wanted_.text().empty(); }
  void add(const Config& config, double seconds) override { keep({&kernel_, config, seconds}); }
  void add(const Config& config, const Cost& cost) override {
    keep({&kernel_, config, cost.seconds(), cost, least_seconds(cost)});
  }

  std::vector<Candidate> candidates;
  bool withheld = false;

 private:
  void keep(Candidate candidate) {
    if (!candidate.config.includes(wanted_)) return;
    if (candidate.config.has(kFiniteOnly) && !wanted_.has(kFiniteOnly)) {
      withheld = true;
    } else {
      candidates.push_back(std::move(candidate));
    }
  }

  const Context& context_;
  const Kernel& kernel_;
  const Config& wanted_;
  bool exhaustive_;
};

/// Whether a kernel's device code is compiled into this library. It isn't for a vendor's library, for
/// generated code or for a user's file.
bool runs_our_code(const Kernel& kernel) {
  const std::string_view name = kernel.info.name;
  const bool is_vendors =
      name.starts_with("cublas") || name.starts_with("cudnn") || name.starts_with("cusparse");
  return !is_vendors && Registry::global().origin(kernel).source.empty();
}

std::vector<Candidate> ask(const Kernel& kernel, const Context& context, const Problem& problem,
                           const Config& wanted, bool exhaustive) {
  const Device device = problem.device();
  require(kernel.info.device == device.kind, "it runs on ", device.is_cuda() ? "the CPU" : "a GPU",
          ", and the tensors are on ", device);
  if (device.is_cuda()) {
    require(problem.gpu().capability >= kOldestCapability, problem.gpu().name, " has compute capability ",
            problem.gpu().capability / 10.0, ", and Opsmith needs 8.0 (Ampere) or later");
    if (runs_our_code(kernel)) require_loadable_code(device);
  }
  require(kernel.info.saves || !problem.saves(), "it doesn't write the outputs that are saved for backward");
  Collector offers(context, kernel, wanted, exhaustive);
  kernel.offer(problem, offers);
  require(!offers.candidates.empty() || !offers.withheld,
          "it could spread a NaN or an infinity: if there are none, add the setting finite=1");
  require(!offers.candidates.empty(), "it offers no configuration", wanted.text().empty() ? "" : " with ",
          wanted.text());
  return std::move(offers.candidates);
}

}  // namespace

std::string Candidate::selector() const {
  return std::string(kernel->info.name) + (config.text().empty() ? "" : ":") + config.text().c_str();
}

Candidates Dispatcher::candidates(const Context& context, const Problem& problem,
                                  std::string_view selector_text, bool exhaustive) {
  const Selector selector(selector_text);
  const Registry& registry = Registry::global();
  const std::vector<const Kernel*> kernels = registry.kernels(problem.op());
  const OutsideCapture outside(context.device);
  const ScopedSpeeds planning_for(context.device);

  Candidates answers;
  for (const Kernel* kernel : kernels) {
    if (!selector.allows(*kernel)) continue;
    try {
      std::ranges::move(ask(*kernel, context, problem, selector.settings, exhaustive),
                        std::back_inserter(answers.accepted));
    } catch (const Unsupported& decline) {
      answers.declines.push_back({kernel, decline.what()});
    }
  }
  if (answers.accepted.empty() && answers.declines.empty()) {
    expect<Unsupported>(!kernels.empty(), problem.op().name(), " has no kernels");
    throw InvalidArgument(problem.op().name(), ": kernel is '", selector.name, "', which is not one of ",
                          join(kernels, [](const Kernel* kernel) { return kernel->info.name; }),
                          ", nor one of their families");
  }

  // A kernel added to someone else's operator must win a race before it displaces that operator's own.
  const std::string home = registry.origin(problem.op()).source;
  std::ranges::stable_sort(answers.accepted, {}, &Candidate::estimated_seconds);
  std::ranges::stable_partition(answers.accepted, [&](const Candidate& candidate) {
    return registry.origin(*candidate.kernel).source == home;
  });
  return answers;
}

}  // namespace opsmith
