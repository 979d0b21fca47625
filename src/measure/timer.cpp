#include "measure/timer.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "core/messages.h"
#include "cuda/event.h"
#include "measure/memory.h"

namespace opsmith::measure {
namespace {

/// The time between two points of a stream.
struct Interval {
  Event start{cudaEventDefault};
  Event end{cudaEventDefault};

  double seconds() const {
    float milliseconds = 0;
    OPSMITH_CUDA(cudaEventSynchronize(end.get()));
    OPSMITH_CUDA(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    return milliseconds * 1e-3;
  }
};

double host_seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace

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

Timer::Timer(const Context& context) : context_(context) {
  if (!context.device.is_cuda()) return;
  ballast_ = Tensor::empty({DType::uint8, context.device, {2 * context.gpu().l2_bytes}}, context.stream);
  set_bytes(ballast_, 0, context.stream);
}

double Timer::once(const std::function<void()>& work) const {
  if (!context_.device.is_cuda()) return host_seconds(work);
  const Interval interval;
  interval.start.record(context_.stream);
  const double queueing = host_seconds(work);
  interval.end.record(context_.stream);
  return std::max(interval.seconds() - queueing, 0.0);
}

std::vector<double> Timer::time_in_turn(std::span<const Replay* const> replays) const {
  std::vector<double> seconds;
  if (!context_.device.is_cuda()) {
    for (const Replay* replay : replays) {
      check_interrupt();
      seconds.push_back(once([&] { replay->launch(nullptr); }));
    }
    return seconds;
  }
  const std::vector<Interval> intervals(replays.size());
  for (size_t i = 0; i < replays.size(); ++i) {
    // This also keeps the GPU busy while the host queues the graph, so no wait for the host is timed.
    read_through_cache(ballast_, context_.stream);
    intervals[i].start.record(context_.stream);
    replays[i]->launch(context_.stream);
    intervals[i].end.record(context_.stream);
  }
  for (const Interval& interval : intervals) seconds.push_back(interval.seconds());
  return seconds;
}

std::vector<double> Timer::medians(std::span<const Replay* const> replays, int rounds) {
  std::vector<std::vector<double>> samples(replays.size());
  std::vector<size_t> order(replays.size());
  std::iota(order.begin(), order.end(), 0);
  for (int round = 0; round < rounds; ++round) {
    check_interrupt();
    std::ranges::shuffle(order, shuffler_);
    std::vector<const Replay*> shuffled;
    shuffled.reserve(order.size());
    for (const size_t index : order) shuffled.push_back(replays[index]);
    const std::vector<double> seconds = time_in_turn(shuffled);
    for (size_t i = 0; i < order.size(); ++i) samples[order[i]].push_back(seconds[i] / shuffled[i]->calls());
  }
  std::vector<double> result(samples.size());
  std::ranges::transform(samples, result.begin(), median);
  return result;
}

}  // namespace opsmith::measure
