// Autotuning has three stages. Every candidate is checked and timed briefly. The close ones are screened
// over a few rounds, and the best of those are timed with care as finalists.
#include "tune/autotune.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <tuple>

#include "core/messages.h"
#include "dispatch/selector.h"
#include "opsmith/dispatcher.h"
#include "opsmith/registry.h"
#include "tune/harness.h"

namespace opsmith::tune {
namespace {

using Outcome = Trial::Outcome;
using Clock = std::chrono::steady_clock;

constexpr int kCandidatesPerKernel = 24;   // Estimates are comparable only within a kernel.
constexpr int kUnrankedPerKernel = 32;     // This is the limit where estimates tie.
constexpr double kFarBehind = 4;           // This is a multiple of the best time so far.
constexpr double kPatienceSeconds = 0.02;  // A kernel that is far behind gets this much time.
constexpr double kSettingUpSeconds = 4;    // A kernel gets this long for plans and sparse formats.
constexpr double kFormatsSeconds = 5;      // All kernels together get this long on a prepared argument.
constexpr double kLongCallSeconds = 1e-3;  // One such call is enough for a replay.
constexpr double kTie = 1.01;              // The final can't resolve a smaller gap.
// Kernels that are this close can change places as the GPU throttles.
constexpr double kClose = 1.03;
constexpr int kMostCloseCandidates = 12;
constexpr double kHeavyFlops = 3e10;
constexpr double kHeavyFlopsPerByte = 300;
constexpr double kWarmUpSeconds = 0.2;
constexpr auto kProgressInterval = std::chrono::seconds(5);

/// A stage says which candidates advance to it, and how long it times them.
struct Stage {
  double margin;  ///< over the best time in the candidate's family
  int places;     ///< overall
  int places_per_family;
  double seconds;
  int fewest_rounds;
  int most_rounds;
};
constexpr Stage kScreening{1.5, 16, 6, 0.04, 2, 5};
constexpr Stage kFinal{1.12, 5, 2, 0.15, 5, 15};

/// How many calls make a replay long enough to hide the cost of starting it.
int calls_lasting(double wanted_seconds, double seconds_each, int most) {
  const double fewest = seconds_each < kLongCallSeconds ? 2 : 1;
  return static_cast<int>(std::clamp<double>(std::ceil(wanted_seconds / seconds_each), fewest, most));
}

bool has_prepared_argument(const Problem& problem) {
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    if (problem.at(i).kind == Value::Kind::prepared) return true;
  }
  return false;
}

/// The baseline kernel's plan, or failing that the one that runs untuned. Null if there is no plan at all.
std::shared_ptr<const Decision> plan_baseline(const Context& context, const Problem& problem) {
  const Registry& registry = Registry::global();
  const std::string home = registry.origin(problem.op()).source;
  std::vector<Candidate> candidates = Dispatcher::candidates(context, problem, {}, false).accepted;
  std::ranges::stable_partition(candidates, [&](const Candidate& candidate) {
    return candidate.kernel->info.baseline && registry.origin(*candidate.kernel).source == home;
  });
  for (const Candidate& candidate : candidates) {
    try {
      return Dispatcher::global().plan(context, problem, candidate);
    } catch (const Unsupported&) {
      continue;
    }
  }
  return nullptr;
}

/// Of the finalists that tie for first, the kernel of lowest rank wins, as it does among equal estimates. A
/// vendor's library then costs its planning and host time only where it is really faster.
void break_tie(std::vector<Trial>& trials) {
  const auto behind = std::ranges::find_if(trials, [&](const Trial& trial) {
    return trial.outcome != Outcome::finalist || trial.seconds > kTie * trials.front().seconds;
  });
  const auto rank = [](const Trial& trial) { return trial.candidate.kernel->info.rank; };
  const auto winner = std::ranges::min_element(trials.begin(), behind, {}, rank);
  if (winner != behind) std::rotate(trials.begin(), winner, winner + 1);
}

struct TimedCandidate : Trial {
  std::shared_ptr<const Decision> decision;
  std::optional<measure::Replay> replay;
};

class Autotuner {
 public:
  Autotuner(const Context& context, std::shared_ptr<const Decision> baseline, const Call* call)
      : context_(context),
        baseline_(std::move(baseline)),
        problem_(baseline_->problem),
        harness_(context, *baseline_, call) {}
  ~Autotuner() {
    // An interrupted race may have left work queued, whose plans are about to go.
    if (context_.device.is_cuda() && cudaStreamSynchronize(context_.stream) != cudaSuccess)
      cudaGetLastError();
  }

  std::vector<Trial> run(const std::vector<Candidate>& candidates) {
    candidates_.resize(candidates.size());
    for (size_t i = 0; i < candidates.size(); ++i) candidates_[i].candidate = candidates[i];
    // The baseline goes last, when it is known whether a second run could be worth its time.
    std::ranges::stable_partition(candidates_,
                                  [&](const TimedCandidate& each) { return !is_baseline(each); });
    std::vector<TimedCandidate*> remaining;
    for (TimedCandidate& each : candidates_) {
      check_interrupt();
      show_progress(each);
      check_and_time(each);
      if (each.outcome == Outcome::slower) remaining.push_back(&each);
    }
    narrow(remaining, kScreening);
    warm_up(remaining);
    time(remaining, kScreening);
    narrow(remaining, kFinal);
    run_final(remaining);

    std::vector<Trial> trials(candidates_.begin(), candidates_.end());
    std::ranges::stable_sort(trials, {}, [](const Trial& t) { return std::pair(t.outcome, t.seconds); });
    break_tie(trials);
    return trials;
  }

 private:
  struct KernelStats {
    int tried = 0;
    double last_estimate = 0;
    double best = HUGE_VAL;
    double spent = 0;
    double setting_up = 0;  ///< without the first candidate, which may have loaded a library
  };

  bool is_baseline(const Trial& trial) const {
    return trial.candidate.kernel == baseline_->candidate.kernel &&
           trial.candidate.config == baseline_->candidate.config;
  }

  const char* reason_to_skip(const Candidate& candidate) {
    const KernelStats& stats = stats_[candidate.kernel];
    const double estimate = candidate.estimated_seconds;
    if (stats.tried >= (estimate == stats.last_estimate ? kUnrankedPerKernel : kCandidatesPerKernel)) {
      return "its kernel has more promising configurations";
    }
    if (stats.spent > kPatienceSeconds && stats.best > kFarBehind * best_) return "its kernel is far behind";
    if (stats.setting_up > kSettingUpSeconds) return "its kernel is slow to set up";
    if (building_formats_ > kFormatsSeconds) return "the time for building formats is spent";
    const bool costly = estimate < Offers::kNoEstimate && estimate > kPatienceSeconds;
    return costly && estimate > 4 * kFarBehind * best_ ? "its estimate is far behind" : nullptr;
  }

  void check_and_time(TimedCandidate& each) {
    if (is_baseline(each)) {
      each.decision = baseline_;
      const bool alone = best_ == HUGE_VAL;
      const double seconds = harness_.baseline_seconds();
      if (seconds > kPatienceSeconds && (alone || seconds > kFarBehind * best_)) {
        each.outcome = Outcome::slower;
        each.seconds = seconds;
        return;
      }
    } else if (const char* reason = reason_to_skip(each.candidate)) {
      each.reason = reason;
      return;
    }
    attempt(each, [&] {
      if (each.decision) return time_briefly(each, harness_.baseline_seconds());
      const Clock::time_point began = Clock::now();
      each.decision = Dispatcher::global().plan(context_, problem_, each.candidate);
      const double first_run_seconds = harness_.check(*each.decision);
      const std::chrono::duration<double> taken = Clock::now() - began;
      time_briefly(each, first_run_seconds);
      if (has_prepared_argument(problem_)) building_formats_ += taken.count();
      if (KernelStats& stats = stats_[each.candidate.kernel]; stats.tried > 1)
        stats.setting_up += taken.count() - each.seconds;
    });
  }

  int brief_calls(double first_run_seconds) const {
    if (first_run_seconds > kLongCallSeconds) return 1;
    if (!context_.device.is_cuda()) return calls_lasting(100e-6, first_run_seconds, 16);
    // A first run says little of a fast GPU kernel, so all go by the least time that the problem could take.
    return calls_lasting(100e-6, std::max({problem_.bytes() / 3e12, problem_.flops() / 8e14, 2e-6}), 16);
  }

  void time_briefly(TimedCandidate& each, double first_run_seconds) {
    const measure::Replay* replay = &capture(each, brief_calls(first_run_seconds));
    const auto sample = [&] { return harness_.medians({&replay, 1}, 1).front(); };
    each.seconds = sample();
    // Other work on the machine only ever adds time, and one unlucky sample mustn't eliminate a candidate.
    const bool cheap =
        each.seconds * replay->calls() < (context_.device.is_cuda() ? kLongCallSeconds : kPatienceSeconds);
    for (int more = cheap ? 2 : 0; more > 0; --more) {
      each.seconds = std::min(each.seconds, sample());
    }
    each.outcome = Outcome::slower;
    KernelStats& stats = stats_[each.candidate.kernel];
    ++stats.tried;
    stats.last_estimate = each.candidate.estimated_seconds;
    stats.best = std::min(stats.best, each.seconds);
    stats.spent += each.seconds * (replay->calls() + 1);
    best_ = std::min(best_, each.seconds);
  }

  const measure::Replay& capture(TimedCandidate& each, int calls) {
    try {
      return each.replay.emplace(harness_.replay(each.decision, calls));
    } catch (const Error&) {
      // Another thread that waits for the whole device spoils a capture, through no fault of the plan's.
      return each.replay.emplace(harness_.replay(each.decision, calls));
    }
  }

  /// Rejects a candidate if `step` throws, unless it took the GPU's context with it.
  template <class Step>
  void attempt(TimedCandidate& each, const Step& step) {
    const auto reject = [&](Outcome outcome, const Error& error) {
      static_cast<Trial&>(each) = {each.candidate, outcome, 0, error.what()};
    };
    try {
      step();
    } catch (const Unsupported& decline) {
      reject(Outcome::declined, decline);
    } catch (const OutOfMemory& shortage) {
      reject(Outcome::declined, shortage);
    } catch (const Error& error) {
      reject(Outcome::failed, error);
      if (!context_.device.is_cuda()) return;
      check_cuda(cudaStreamSynchronize(context_.stream),
                 Text("tuning ", each.candidate.selector(), " on ", problem_).c_str());
    }
  }

  static void narrow(std::vector<TimedCandidate*>& remaining, const Stage& stage) {
    std::ranges::stable_sort(remaining, {}, &TimedCandidate::seconds);
    std::map<std::string_view, std::vector<double>> families;
    std::vector<TimedCandidate*> advancing;
    for (TimedCandidate* each : remaining) {
      std::vector<double>& ahead = families[family_of(*each->candidate.kernel)];
      const double behind = each->seconds / remaining.front()->seconds;
      const bool placed = (std::ssize(advancing) < stage.places && behind <= stage.margin) ||
                          (std::ssize(advancing) < kMostCloseCandidates && behind <= kClose);
      const bool placed_in_family = ahead.empty() || (std::ssize(ahead) < stage.places_per_family &&
                                                      each->seconds <= stage.margin * ahead.front());
      if (advancing.empty() || placed || (placed_in_family && behind <= kFarBehind && each->replay)) {
        advancing.push_back(each);
      }
      ahead.push_back(each->seconds);
    }
    remaining = std::move(advancing);
  }

  void time(const std::vector<TimedCandidate*>& remaining, const Stage& stage) {
    if (remaining.empty() || !remaining.front()->replay) return;
    std::vector<const measure::Replay*> replays;
    double round_seconds = 0;
    for (const TimedCandidate* each : remaining) {
      replays.push_back(&*each->replay);
      round_seconds += each->seconds * each->replay->calls();
    }
    const double fewest = remaining.size() > 1 ? stage.fewest_rounds : 0;
    const auto rounds =
        static_cast<int>(std::clamp<double>(stage.seconds / round_seconds, fewest, stage.most_rounds));
    if (rounds == 0) return;
    const std::vector<double> medians = harness_.medians(replays, rounds);
    for (size_t i = 0; i < remaining.size(); ++i) remaining[i]->seconds = medians[i];
  }

  /// Large GEMMs warm up first, so that tuning sees sustained clocks.
  void warm_up(const std::vector<TimedCandidate*>& remaining) {
    if (remaining.size() < 2 || !remaining.front()->replay || !context_.device.is_cuda()) return;
    const TimedCandidate& leader = *remaining.front();
    if (problem_.flops() < kHeavyFlops || problem_.flops() < kHeavyFlopsPerByte * problem_.bytes()) return;
    const auto count =
        static_cast<size_t>(std::ceil(kWarmUpSeconds / (leader.seconds * leader.replay->calls())));
    harness_.medians(std::vector(count, &*leader.replay), 1);
  }

  void run_final(std::vector<TimedCandidate*>& remaining) {
    if (remaining.empty()) return;
    const int calls = calls_lasting(600e-6, remaining.front()->seconds, 96);
    for (TimedCandidate* each : remaining) {
      each->outcome = Outcome::finalist;
      if (each->replay && each->replay->calls() != calls) attempt(*each, [&] { capture(*each, calls); });
    }
    std::erase_if(remaining, [](const TimedCandidate* each) { return each->outcome != Outcome::finalist; });
    time(remaining, kFinal);
  }

  void show_progress(const TimedCandidate& next) {
    if (Clock::now() - last_shown_ < kProgressInterval) return;
    last_shown_ = Clock::now();
    print_line(Text("tuning ", problem_, ": candidate ", &next - candidates_.data() + 1, " of ",
                    candidates_.size()));
  }

  Context context_;
  std::shared_ptr<const Decision> baseline_;
  const Problem& problem_;
  Clock::time_point last_shown_ = Clock::now();
  Harness harness_;
  std::vector<TimedCandidate> candidates_;
  std::map<const Kernel*, KernelStats> stats_;
  double best_ = HUGE_VAL;
  double building_formats_ = 0;
};

}  // namespace

std::vector<Trial> autotune(const Context& context, const Problem& problem, const Call* call,
                            std::string_view selector) {
  const std::vector<Candidate> candidates = Dispatcher::candidates(context, problem, selector, true).accepted;
  if (candidates.empty()) return {};
  auto baseline = plan_baseline(context, problem);
  if (!baseline) return {};
  return Autotuner(context, std::move(baseline), call).run(candidates);
}

const char* name_of(Outcome outcome) {
  constexpr const char* kNames[] = {"finalist", "slower", "skipped", "declined", "failed"};
  return kNames[static_cast<int>(outcome)];
}

}  // namespace opsmith::tune
