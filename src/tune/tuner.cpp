// The dispatcher's advisor: it runs one race at a time on each device, and reports and stores the results.
#include <chrono>
#include <cmath>
#include <map>
#include <thread>

#include "core/fork.h"
#include "core/messages.h"
#include "core/trial_formats.h"
#include "cuda/device.h"
#include "cuda/nvtx.h"
#include "dispatch/planning.h"
#include "opsmith/dispatcher.h"
#include "opsmith/tensor.h"
#include "tune/race.h"
#include "tune/winners.h"

#include <cuda_runtime_api.h>

namespace opsmith {
namespace {

/// Two races on a device would spoil each other's times, so they take turns in its one lane.
struct Lane {
  RobustMutex mutex;        // a child plan races while its parent is planned
  Stream stream = nullptr;  // never destroyed: formats prepared in a race are freed in its order
};

ForkSafeMutex lanes_mutex;
auto& lanes = *new std::map<int, Lane>;

Lane& lane_of(Device device) {
  const std::lock_guard lock(lanes_mutex);
  return lanes[device.is_cuda() ? device.index : -1];
}

std::unique_lock<RobustMutex> wait_for_turn(Device device) {
  Lane& lane = lane_of(device);
  std::unique_lock turn(lane.mutex, std::defer_lock);
  while (!turn.try_lock()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    check_interrupt();
  }
  if (device.is_cuda() && !lane.stream) {
    const OutsideCapture outside(device);
    OPSMITH_CUDA(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
  }
  return turn;
}

bool has_winner(const std::vector<Trial>& trials) {
  return !trials.empty() && trials.front().outcome == Trial::Outcome::finalist;
}

void log(const Problem& problem, const std::vector<Trial>& trials, double seconds) {
  Text table("raced ", problem, " in ", std::lround(seconds * 1e3), " ms");
  for (const Trial& trial : trials) {
    if (trial.outcome == Trial::Outcome::skipped && log_level < 2) continue;
    table.add("\n  ", tune::name_of(trial.outcome), " ", trial.candidate.selector(), ": ");
    if (trial.seconds > 0) table.add(std::round(trial.seconds * 1e8) / 100, " us");
    table.add(trial.reason);
  }
  print_line(table);
}

void warn_of_failures(const Problem& problem, const std::vector<Trial>& trials) {
  Text failures;
  for (const Trial& trial : trials) {
    if (trial.outcome == Trial::Outcome::failed)
      failures.add("\n  ", trial.candidate.selector(), ": ", trial.reason);
  }
  if (!failures.empty()) warn(Text("left out of the race for ", problem, ":", failures));
}

std::vector<Trial> race_and_store(const Context& caller, const Problem& problem, const Call* call,
                                  std::string_view selector) {
  const auto turn = wait_for_turn(caller.device);
  const NvtxRange range(Text("race ", problem).c_str());
  const OutsideCapture outside(caller.device);  // of other threads
  const Context context{.device = caller.device, .stream = lane_of(caller.device).stream};
  // The caller's queued work may be writing the indices that are copied, and would share the GPU.
  order_streams(caller.device, caller.stream, context.stream);

  const auto start = std::chrono::steady_clock::now();
  TrialFormats losers_too;
  std::vector<Trial> trials = tune::run_race(context, problem, call, selector);
  if (has_winner(trials)) {
    tune::store_winners(problem, selector, trials);
    Dispatcher::global().invalidate();
  }
  if (log_level >= 1)
    log(problem, trials, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  warn_of_failures(problem, trials);
  return trials;
}

class Tuner final : public Advisor {
 public:
  std::optional<Candidate> recall(const Problem& problem, std::string_view selector,
                                  bool would_race) override {
    return tune::stored_winner(problem, selector, would_race);
  }

  std::optional<Candidate> race(const Context& context, const Problem& problem, const Call* call,
                                std::string_view selector) override {
    const auto before = recall(problem, selector, true);  // if there is one, it failed to plan
    const auto turn = wait_for_turn(context.device);
    if (auto raced_meanwhile = recall(problem, selector, true); raced_meanwhile && !before)
      return raced_meanwhile;
    try {
      const std::vector<Trial> trials = race_and_store(context, problem, call, selector);
      if (has_winner(trials)) return trials.front().candidate;
    } catch (const OutOfMemory& shortage) {
      warn(Text("not tuning ", problem, ": ", shortage.what()));
    }
    return std::nullopt;
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it only allocates
[[maybe_unused]] const bool installed = (Dispatcher::global().set_advisor(new Tuner), true);

}  // namespace

std::vector<Trial> race(const Context& context, const Call& call, std::string_view selector) {
  expect<Error>(!context.capturing(), "kernels can't be raced during graph capture");
  const ScopedModes children_too({.tuning = true, .deterministic = modes().deterministic});
  Problem problem(call, modes().deterministic);
  expect(problem.device() == context.device, call.op().name(), ": the tensors are on ", problem.device(),
         ", but the context is on ", context.device);
  problem.complete();
  if (!has_work(problem)) return {};
  tune::stored_winner(problem, selector, false);  // loads it if it is a kept kernel, so that it races too
  return race_and_store(context, problem, has_memory(call) ? &call : nullptr, selector);
}

}  // namespace opsmith
