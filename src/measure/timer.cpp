#include "measure/timer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/messages.h"
#include "cuda/device.h"

namespace opsmith::measure {

Replay::Replay(const Context& context, int calls, std::function<void(int)> call)
    : calls_(calls), call_(std::move(call)) {
  if (context.device.is_cuda()) capture(context.stream);
}

void Replay::call_all() const {
  for (int i = 0; i < calls_; ++i) call_(i);
}

void Replay::capture(Stream stream) {
  cudaGraph_t raw = nullptr;
  OPSMITH_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    call_all();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &raw) == cudaSuccess) cudaGraphDestroy(raw);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &raw), "capturing it in a CUDA graph");
  const vendor::Handle<cudaGraph_t> graph(raw, [](cudaGraph_t done) { cudaGraphDestroy(done); });
  size_t nodes = 0;
  OPSMITH_CUDA(cudaGraphGetNodes(raw, nullptr, &nodes));
  expect<Error>(nodes > 0, "it queued nothing on the context's stream");
  cudaGraphExec_t executable = nullptr;
  OPSMITH_CUDA(cudaGraphInstantiate(&executable, raw));
  graph_ = {executable, [](cudaGraphExec_t done) { cudaGraphExecDestroy(done); }};
  OPSMITH_CUDA(cudaGraphUpload(executable, stream));
}

void Replay::launch(Stream stream) const {
  if (!graph_) return call_all();
  OPSMITH_CUDA(cudaGraphLaunch(graph_.get(), stream));
}

double Timer::Interval::seconds() const {
  if (events.empty()) return host_seconds();
  float milliseconds = 0;
  OPSMITH_CUDA(cudaEventSynchronize(events[1].get()));
  OPSMITH_CUDA(cudaEventElapsedTime(&milliseconds, events[0].get(), events[1].get()));
  return milliseconds * 1e-3;
}

void Timer::start() {
  Interval& interval = intervals_.emplace_back(Interval{.item = item_});
  if (context_.device.is_cuda()) {
    const DeviceGuard guard(context_.device);
    for (int i = 0; i < 2; ++i) interval.events.emplace_back(cudaEventDefault);
    interval.events[0].record(context_.stream);
  }
  interval.began = Clock::now();
}

void Timer::stop() {
  expect(!intervals_.empty(), "the timer was stopped, but never started");
  Interval& interval = intervals_.back();
  interval.ended = Clock::now();
  if (!context_.device.is_cuda()) return;
  const DeviceGuard guard(context_.device);
  interval.events[1].record(context_.stream);
}

std::vector<std::vector<double>> Timer::interleave(size_t count, int rounds,
                                                   const std::function<void(size_t)>& sample) {
  intervals_.clear();
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int round = 0; round < rounds; ++round) {
    std::ranges::shuffle(order, shuffler_);
    for (const size_t item : order) {
      // The test may wait for Python's lock, during which a GPU's queue could run dry.
      if (!context_.device.is_cuda() || item == order.front()) check_interrupt();
      sample(item_ = item);
    }
  }
  const DeviceGuard guard(context_.device);
  std::vector<std::vector<double>> seconds(count);
  for (const Interval& interval : std::exchange(intervals_, {}))
    seconds[interval.item].push_back(interval.seconds());
  return seconds;
}

double Timer::once(const std::function<void()>& work) {
  intervals_.clear();
  start();
  work();
  stop();
  const Interval& interval = intervals_.back();
  return std::max(interval.seconds() - (context_.device.is_cuda() ? interval.host_seconds() : 0), 0.0);
}

}  // namespace opsmith::measure
