#include "tune/harness.h"

#include <algorithm>
#include <cmath>

namespace opsmith::tune {
namespace {

using Kind = Parameter::Kind;

/// A thin slice of a large tensor has few bytes to move, but takes the whole tensor's memory.
constexpr int64_t kMostRotatingBytes = int64_t{1} << 30;

double roundoff(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::complex128:
      return 0x1p-53;
    case DType::float16:
      return 0x1p-11;
    case DType::bfloat16:
      return 0x1p-8;
    case DType::float8_e4m3fn:
      return 0x1p-4;
    case DType::float8_e5m2:
      return 0x1p-3;
    default:
      return 0x1p-24;
  }
}

/// How far two right answers may be apart, as a share of an element's size plus the output's typical size:
/// a few roundings in the coarsest type that takes part, and the error of summing in another order.
double allowed_error(const Problem& problem, const Layout& out) {
  double coarsest = roundoff(out.dtype);
  double summed_in = std::min(coarsest, 0x1p-24);
  double terms = depth_of(problem);
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    if (!is_tensor(problem, i, Kind::input)) continue;
    const Layout& in = problem.at(i).tensor;
    // An operator needn't state its FLOPs, so any of its dimensions may be summed over.
    terms = std::max(
        terms, static_cast<double>(in.numel()) / static_cast<double>(std::max<int64_t>(out.numel(), 1)));
    for (const int64_t size : in.shape) terms = std::max(terms, static_cast<double>(size));
    if (!is_floating(in.dtype) && !is_complex(in.dtype)) continue;
    // Nothing is rounded to fp8 on the way, but its tensor cores keep few bits of a sum.
    coarsest = std::max(coarsest, is_fp8(in.dtype) ? 0x1p-7 : roundoff(in.dtype));
    summed_in = std::max(summed_in, std::min(roundoff(in.dtype), 0x1p-24));
    if (problem.precision() != Precision::highest && roundoff(in.dtype) == 0x1p-24) {
      coarsest = std::max(coarsest, 0x1p-9);
    }
    if (problem.precision() == Precision::fp16 && in.dtype == DType::float16) {
      coarsest = std::max(coarsest, 0x1p-13 * std::sqrt(depth_of(problem)));
    }
  }
  return 4 * coarsest + summed_in * (256 + 32 * std::sqrt(terms));
}

}  // namespace

Harness::Harness(const Context& context, const Decision& baseline, const Call* original)
    : context_(context),
      problem_(baseline.problem),
      timer_(context),
      pristine_(problem_, context.stream),
      reference_(problem_, context.stream) {
  pristine_.generate_inputs(original);
  sets_.emplace_back(problem_, context.stream);
  baseline_seconds_ = run_once(baseline, reference_);
  for (int i = 0; i < problem_.op().parameter_count(); ++i) {
    if (!is_written(problem_, i)) continue;
    const double share = allowed_error(problem_, reference_.tensor(i));
    tolerances_[i] = {share, share * measure::root_mean_square(reference_.tensor(i), context.stream)};
  }
  sets_.front().reset_from(pristine_);
}

Context Harness::with_workspace_for(const Decision& decision) {
  // Plans share it. A replay keeps the one that it was captured with, so it grows in large steps.
  const int64_t held = workspace_.data ? workspace_.bytes() : 0;
  if (decision.workspace_bytes > held) {
    const int64_t bytes = std::max(decision.workspace_bytes, held + held / 2);
    workspace_ = Tensor::empty({DType::uint8, context_.device, {bytes}}, context_.stream);
  }
  Context context = context_;
  context.workspace = workspace_.data;
  return context;
}

double Harness::run_once(const Decision& decision, const ScratchCall& scratch) {
  const Context context = with_workspace_for(decision);
  const Layout used(DType::uint8, context.device, {decision.workspace_bytes});
  measure::set_bytes({used, context.workspace}, kPoison, context.stream);
  scratch.reset_from(pristine_);
  return timer_.once([&] { decision.run_in_workspace(context, scratch.call()); });
}

double Harness::check(const Decision& decision) {
  const ScratchCall& scratch = sets_.front();
  const double seconds = run_once(decision, scratch);
  for (int i = 0; i < problem_.op().parameter_count(); ++i) {
    const char* name = problem_.op().parameter(i).name;
    const TensorView& tensor = scratch.tensor(i);
    if (is_written(problem_, i)) {
      const int64_t wrong =
          measure::count_mismatches(tensor, reference_.tensor(i), tolerances_[i], context_.stream);
      expect<Error>(wrong == 0, name, " differs from the baseline's in ", wrong, " of ",
                    tensor.numel() * (is_complex(tensor.dtype) ? 2 : 1), " values");
    } else if (is_tensor(problem_, i, Kind::input) && !problem_.at(i).is_output_too) {
      expect<Error>(measure::same_bytes(tensor, pristine_.tensor(i), context_.stream),
                    "it changed its input ", name);
    }
  }
  return seconds;
}

void Harness::add_sets(int wanted) {
  if (!context_.device.is_cuda()) return;
  const auto needs_another = [&] {
    const auto count = std::ssize(sets_);
    return count < wanted && (count + 1) * pristine_.bytes() <= kMostRotatingBytes &&
           static_cast<double>(count) * problem_.bytes() <= 2.0 * context_.gpu().l2_bytes;
  };
  try {
    while (needs_another()) sets_.emplace_back(problem_, context_.stream).reset_from(pristine_);
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch)
    // Fewer sets leave the cache warmer, which is better than not tuning.
  }
}

measure::Replay Harness::replay(const std::shared_ptr<const Decision>& decision, int calls) {
  add_sets(calls);
  const Context context = with_workspace_for(*decision);
  return {context, calls, [this, decision, context, kept = workspace_](int index) {
            decision->run_in_workspace(context, sets_[index % sets_.size()].call());
          }};
}

}  // namespace opsmith::tune
