// A race has three stages: each entrant is checked and timed once, the close ones run heats, and the best
// of those run a final.
#include "tune/race.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <tuple>

#include "core/messages.h"
#include "dispatch/selector.h"
#include "opsmith/dispatcher.h"
#include "opsmith/registry.h"
#include "tune/track.h"

namespace opsmith::tune {
namespace {

using Outcome = Trial::Outcome;
using Clock = std::chrono::steady_clock;

constexpr int kEntrantsPerKernel = 24;     // estimates compare well within a kernel, but not between kernels
constexpr int kUnrankedPerKernel = 32;     // where estimates tie, they can't say which to leave out
constexpr double kHopeless = 4;            // times the best so far
constexpr double kPatienceSeconds = 0.02;  // spent on a hopeless kernel before its other entrants are skipped
constexpr double kSettingUpSeconds = 4;    // likewise, on plans and on formats of a large sparse matrix
constexpr double kLongCallSeconds = 1e-3;  // one such call is enough for a replay
constexpr double kTie = 1.01;              // finer than a final can tell
// Kernels that are this close can change places as the GPU throttles.
constexpr double kClose = 1.03;
constexpr int kMostCloseEntrants = 12;
constexpr double kHeavyFlops = 3e10;
constexpr double kHeavyFlopsPerByte = 300;
constexpr double kWarmUpSeconds = 0.2;
constexpr auto kProgressInterval = std::chrono::seconds(5);

/// Who goes on to a stage, and how long it runs.
struct Stage {
  double margin;  ///< over the best time of the entrant's family
  int places;     ///< overall
  int places_per_family;
  double seconds;
  int fewest_rounds;
  int most_rounds;
};
constexpr Stage kHeats{1.5, 16, 6, 0.04, 2, 5};
constexpr Stage kFinal{1.12, 5, 2, 0.15, 5, 15};

/// How many calls make a replay long enough to hide the cost of starting it.
int calls_lasting(double wanted_seconds, double seconds_each, int most) {
  const double fewest = seconds_each < kLongCallSeconds ? 2 : 1;
  return static_cast<int>(std::clamp<double>(std::ceil(wanted_seconds / seconds_each), fewest, most));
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

struct Entrant : Trial {
  std::shared_ptr<const Decision> decision;
  std::optional<measure::Replay> replay;
};

class Race {
 public:
  Race(const Context& context, std::shared_ptr<const Decision> baseline, const Call* call)
      : context_(context),
        baseline_(std::move(baseline)),
        problem_(baseline_->problem),
        track_(context, *baseline_, call) {}
  ~Race() {
    // An interrupted race may have left work queued, whose plans are about to go.
    if (context_.device.is_cuda() && cudaStreamSynchronize(context_.stream) != cudaSuccess)
      cudaGetLastError();
  }

  std::vector<Trial> run(const std::vector<Candidate>& candidates) {
    entrants_.resize(candidates.size());
    for (size_t i = 0; i < candidates.size(); ++i) entrants_[i].candidate = candidates[i];
    // The baseline goes last, when it is known whether a second run could be worth its time.
    std::ranges::stable_partition(entrants_, [&](const Entrant& entrant) { return !is_baseline(entrant); });
    std::vector<Entrant*> field;
    for (Entrant& entrant : entrants_) {
      check_interrupt();
      show_progress(entrant);
      qualify(entrant);
      if (entrant.outcome == Outcome::slower) field.push_back(&entrant);
    }
    narrow(field, kHeats);
    warm_up(field);
    time(field, kHeats);
    narrow(field, kFinal);
    run_final(field);

    std::vector<Trial> trials(entrants_.begin(), entrants_.end());
    std::ranges::stable_sort(trials, {}, [](const Trial& t) { return std::pair(t.outcome, t.seconds); });
    break_tie(trials);
    return trials;
  }

 private:
  struct Record {
    int entered = 0;
    double last_estimate = 0;
    double best = HUGE_VAL;
    double spent = 0;
    double setting_up = 0;  ///< apart from the first entrant's, which may have loaded a library
  };

  bool is_baseline(const Trial& trial) const {
    return trial.candidate.kernel == baseline_->candidate.kernel &&
           trial.candidate.config == baseline_->candidate.config;
  }

  const char* reason_to_skip(const Candidate& candidate) {
    const Record& record = records_[candidate.kernel];
    const double estimate = candidate.estimated_seconds;
    if (record.entered >= (estimate == record.last_estimate ? kUnrankedPerKernel : kEntrantsPerKernel)) {
      return "its kernel has more promising configurations";
    }
    if (record.spent > kPatienceSeconds && record.best > kHopeless * best_) return "its kernel is far behind";
    if (record.setting_up > kSettingUpSeconds) return "its kernel is slow to set up";
    const bool costly = estimate < Offers::kNoEstimate && estimate > kPatienceSeconds;
    return costly && estimate > 4 * kHopeless * best_ ? "its estimate is far behind" : nullptr;
  }

  void qualify(Entrant& entrant) {
    if (is_baseline(entrant)) {
      entrant.decision = baseline_;
      const bool alone = best_ == HUGE_VAL;
      const double seconds = track_.baseline_seconds();
      if (seconds > kPatienceSeconds && (alone || seconds > kHopeless * best_)) {
        entrant.outcome = Outcome::slower;
        entrant.seconds = seconds;
        return;
      }
    } else if (const char* reason = reason_to_skip(entrant.candidate)) {
      entrant.reason = reason;
      return;
    }
    attempt(entrant, [&] {
      if (entrant.decision) return screen(entrant, track_.baseline_seconds());
      const Clock::time_point began = Clock::now();
      entrant.decision = Dispatcher::global().plan(context_, problem_, entrant.candidate);
      const double first_run_seconds = track_.check(*entrant.decision);
      const std::chrono::duration<double> taken = Clock::now() - began;
      screen(entrant, first_run_seconds);
      if (Record& record = records_[entrant.candidate.kernel]; record.entered > 1)
        record.setting_up += taken.count() - entrant.seconds;
    });
  }

  int screening_calls(double first_run_seconds) const {
    if (first_run_seconds > kLongCallSeconds) return 1;
    if (!context_.device.is_cuda()) return calls_lasting(100e-6, first_run_seconds, 16);
    // A first run says little of a fast GPU kernel, so all go by the least time that the problem could take.
    return calls_lasting(100e-6, std::max({problem_.bytes() / 3e12, problem_.flops() / 8e14, 2e-6}), 16);
  }

  void screen(Entrant& entrant, double first_run_seconds) {
    const measure::Replay* replay = &capture(entrant, screening_calls(first_run_seconds));
    const auto sample = [&] { return track_.timer().medians({&replay, 1}, 1).front(); };
    entrant.seconds = sample();
    // Other work on the machine only ever adds time, and one unlucky sample mustn't lose the race.
    const bool cheap =
        entrant.seconds * replay->calls() < (context_.device.is_cuda() ? kLongCallSeconds : kPatienceSeconds);
    for (int more = cheap ? 2 : 0; more > 0; --more) {
      entrant.seconds = std::min(entrant.seconds, sample());
    }
    entrant.outcome = Outcome::slower;
    Record& record = records_[entrant.candidate.kernel];
    ++record.entered;
    record.last_estimate = entrant.candidate.estimated_seconds;
    record.best = std::min(record.best, entrant.seconds);
    record.spent += entrant.seconds * (replay->calls() + 1);
    best_ = std::min(best_, entrant.seconds);
  }

  const measure::Replay& capture(Entrant& entrant, int calls) {
    try {
      return entrant.replay.emplace(track_.replay(entrant.decision, calls));
    } catch (const Error&) {
      // Another thread that waits for the whole device spoils a capture, through no fault of the plan's.
      return entrant.replay.emplace(track_.replay(entrant.decision, calls));
    }
  }

  /// Puts an entrant out of the race if `step` throws, unless it took the GPU's context with it.
  template <class Step>
  void attempt(Entrant& entrant, const Step& step) {
    const auto put_out = [&](Outcome outcome, const Error& error) {
      static_cast<Trial&>(entrant) = {entrant.candidate, outcome, 0, error.what()};
    };
    try {
      step();
    } catch (const Unsupported& decline) {
      put_out(Outcome::declined, decline);
    } catch (const OutOfMemory& shortage) {
      put_out(Outcome::declined, shortage);
    } catch (const Error& error) {
      put_out(Outcome::failed, error);
      if (!context_.device.is_cuda()) return;
      check_cuda(cudaStreamSynchronize(context_.stream),
                 Text("racing ", entrant.candidate.selector(), " on ", problem_).c_str());
    }
  }

  static void narrow(std::vector<Entrant*>& field, const Stage& stage) {
    std::ranges::stable_sort(field, {}, &Entrant::seconds);
    std::map<std::string_view, std::vector<double>> families;
    std::vector<Entrant*> kept;
    for (Entrant* entrant : field) {
      std::vector<double>& ahead = families[family_of(*entrant->candidate.kernel)];
      const double behind = entrant->seconds / field.front()->seconds;
      const bool placed = (std::ssize(kept) < stage.places && behind <= stage.margin) ||
                          (std::ssize(kept) < kMostCloseEntrants && behind <= kClose);
      const bool placed_in_family = ahead.empty() || (std::ssize(ahead) < stage.places_per_family &&
                                                      entrant->seconds <= stage.margin * ahead.front());
      if (kept.empty() || placed || (placed_in_family && behind <= kHopeless && entrant->replay)) {
        kept.push_back(entrant);
      }
      ahead.push_back(entrant->seconds);
    }
    field = std::move(kept);
  }

  void time(const std::vector<Entrant*>& field, const Stage& stage) {
    if (field.empty() || !field.front()->replay) return;
    std::vector<const measure::Replay*> replays;
    double round_seconds = 0;
    for (const Entrant* entrant : field) {
      replays.push_back(&*entrant->replay);
      round_seconds += entrant->seconds * entrant->replay->calls();
    }
    const double fewest = field.size() > 1 ? stage.fewest_rounds : 0;
    const auto rounds =
        static_cast<int>(std::clamp<double>(stage.seconds / round_seconds, fewest, stage.most_rounds));
    if (rounds == 0) return;
    const std::vector<double> medians = track_.timer().medians(replays, rounds);
    for (size_t i = 0; i < field.size(); ++i) field[i]->seconds = medians[i];
  }

  /// Heavy products lower the GPU's clock within a fraction of a second, and some kernels lose more by that.
  void warm_up(const std::vector<Entrant*>& field) {
    if (field.size() < 2 || !field.front()->replay || !context_.device.is_cuda()) return;
    const Entrant& leader = *field.front();
    if (problem_.flops() < kHeavyFlops || problem_.flops() < kHeavyFlopsPerByte * problem_.bytes()) return;
    const auto count =
        static_cast<size_t>(std::ceil(kWarmUpSeconds / (leader.seconds * leader.replay->calls())));
    track_.timer().medians(std::vector(count, &*leader.replay), 1);
  }

  void run_final(std::vector<Entrant*>& field) {
    if (field.empty()) return;
    const int calls = calls_lasting(600e-6, field.front()->seconds, 96);
    for (Entrant* entrant : field) {
      entrant->outcome = Outcome::finalist;
      if (entrant->replay && entrant->replay->calls() != calls)
        attempt(*entrant, [&] { capture(*entrant, calls); });
    }
    std::erase_if(field, [](const Entrant* entrant) { return entrant->outcome != Outcome::finalist; });
    time(field, kFinal);
  }

  void show_progress(const Entrant& next) {
    if (Clock::now() - last_shown_ < kProgressInterval) return;
    last_shown_ = Clock::now();
    print_line(
        Text("tuning ", problem_, ": candidate ", &next - entrants_.data() + 1, " of ", entrants_.size()));
  }

  Context context_;
  std::shared_ptr<const Decision> baseline_;
  const Problem& problem_;
  Clock::time_point last_shown_ = Clock::now();
  Track track_;
  std::vector<Entrant> entrants_;
  std::map<const Kernel*, Record> records_;
  double best_ = HUGE_VAL;
};

}  // namespace

std::vector<Trial> run_race(const Context& context, const Problem& problem, const Call* call,
                            std::string_view selector) {
  const std::vector<Candidate> candidates = Dispatcher::candidates(context, problem, selector, true).accepted;
  if (candidates.empty()) return {};
  auto baseline = plan_baseline(context, problem);
  if (!baseline) return {};
  return Race(context, std::move(baseline), call).run(candidates);
}

const char* name_of(Outcome outcome) {
  constexpr const char* kNames[] = {"finalist", "slower", "skipped", "declined", "failed"};
  return kNames[static_cast<int>(outcome)];
}

}  // namespace opsmith::tune
