#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <functional>
#include <random>
#include <vector>

#include "cuda/event.h"
#include "opsmith/context.h"

namespace opsmith::measure {

/// A run of calls that can be repeated: on a GPU a CUDA graph, so that no host time is counted.
class Replay {
 public:
  /// `call(i)` queues the i-th on the context's stream. Throws if they can't be captured, or queue nothing.
  Replay(const Context& context, int calls, std::function<void(int)> call);

  int calls() const { return calls_; }
  void launch(Stream stream) const;

 private:
  void call_all() const;
  void capture(Stream stream);

  int calls_;
  std::function<void(int)> call_;
  vendor::Handle<cudaGraphExec_t> graph_;
};

/// The one timer, which serves the autotuner, `bench` and the benchmark scripts. On a GPU it records events
/// on the context's stream. On the CPU it reads the clock.
class Timer {
 public:
  Timer(const Context& context, uint64_t seed) : context_(context), shuffler_(seed) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Calls `sample(i)` for each of `count` items in each round, and returns the seconds of each item's
  /// intervals. A GPU's clock depends on what it has just run, so every round has a new order. All rounds are
  /// queued before any is waited for.
  std::vector<std::vector<double>> interleave(size_t count, int rounds,
                                              const std::function<void(size_t)>& sample);
  /// `sample` calls these two around the work that counts.
  void start();
  void stop();

  /// Runs `work` and waits for it. On a GPU the time is a lower bound: a first call may spend long loading
  /// code, so the host's time is taken off.
  double once(const std::function<void()>& work);

 private:
  using Clock = std::chrono::steady_clock;
  struct Interval {
    size_t item;
    std::vector<Event> events;  ///< the start and the end, on a GPU
    Clock::time_point began, ended;

    double host_seconds() const { return std::chrono::duration<double>(ended - began).count(); }
    double seconds() const;
  };

  Context context_;
  std::mt19937_64 shuffler_;
  size_t item_ = 0;
  std::vector<Interval> intervals_;
};

}  // namespace opsmith::measure
