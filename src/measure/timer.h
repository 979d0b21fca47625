#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <random>
#include <span>
#include <vector>

#include "opsmith/tensor.h"
#include "opsmith/vendor/handle.h"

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

/// Times work on a stream that nothing else uses, or by the clock on the CPU.
class Timer {
 public:
  explicit Timer(const Context& context);

  /// Runs `work` and waits for it. On a GPU the time is a lower bound: a first call may spend long loading
  /// code, so the host's time is taken off.
  double once(const std::function<void()>& work) const;
  /// Each replay's median seconds a call. A GPU's clock depends on what it has just run, so the replays take
  /// turns, in a new order each round. Each starts with a cold L2 cache.
  std::vector<double> medians(std::span<const Replay* const> replays, int rounds);

 private:
  std::vector<double> time_in_turn(std::span<const Replay* const> replays) const;

  Context context_;
  Tensor ballast_;
  std::mt19937 shuffler_{std::random_device()()};
};

}  // namespace opsmith::measure
