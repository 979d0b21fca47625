#include "cuda/graph.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "cuda/device.h"
#include "opsmith/format_memory.h"

namespace opsmith {
namespace {

/// These are the objects and workspaces that one graph keeps alive.
struct Resources {
  std::set<std::shared_ptr<const void>> objects;
  /// The key includes the thread, because cudaStreamPerThread is a different stream on each.
  std::map<std::pair<Stream, std::thread::id>, Tensor> workspaces;
};

struct Graphs {
  std::mutex mutex;  ///< never held during a CUDA call, which may be waiting for `retire`
  std::map<uintptr_t, std::shared_ptr<Resources>> by_capture;
  std::vector<std::shared_ptr<Resources>> destroyed;
  std::atomic<bool> any_destroyed = false;
  void (*notify)() = nullptr;
};

Graphs& graphs() {
  static Graphs& instance = *new Graphs;
  return instance;
}

void retire(void* capture) {
  Graphs& all = graphs();
  const std::lock_guard lock(all.mutex);
  all.destroyed.push_back(std::move(all.by_capture.extract(reinterpret_cast<uintptr_t>(capture)).mapped()));
  all.any_destroyed = true;
  if (all.notify) all.notify();
}

/// Returns null unless the stream is in a valid capture.
std::shared_ptr<Resources> resources_of(const Context& context) {
  if (!context.capturing()) return nullptr;
  const OutsideCapture outside(context.device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  OPSMITH_CUDA(cudaStreamGetCaptureInfo(context.stream, &status, &capture, &graph));
  if (status != cudaStreamCaptureStatusActive) return nullptr;

  auto resources = std::make_shared<Resources>();
  {
    const std::lock_guard lock(graphs().mutex);
    const auto [found, added] = graphs().by_capture.try_emplace(capture, resources);
    if (!added) return found->second;
  }
  cudaUserObject_t object = nullptr;
  OPSMITH_CUDA(cudaUserObjectCreate(&object, reinterpret_cast<void*>(capture), retire, 1,
                                    cudaUserObjectNoDestructorSync));
  OPSMITH_CUDA(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  return resources;
}

}  // namespace

void keep_for_graph(const Context& context, std::shared_ptr<const void> object) {
  if (const auto resources = resources_of(context)) {
    const std::lock_guard lock(graphs().mutex);
    if (!resources->objects.contains(object)) resources->objects.insert(std::move(object));
  }
}

void* graph_workspace(const Context& context, int64_t bytes) {
  const auto resources = resources_of(context);
  expect<Error>(resources != nullptr, "the graph capture has been invalidated by an earlier error");
  std::unique_lock lock(graphs().mutex);
  Tensor& workspace = resources->workspaces[{context.stream, std::this_thread::get_id()}];
  lock.unlock();
  const int64_t held = workspace.data ? workspace.bytes() : 0;
  if (bytes > held) {
    // Earlier calls keep using the smaller workspace, so growth is geometric to limit the waste.
    if (held > 0) keep_for_graph(context, std::make_shared<Tensor>(workspace));
    workspace = format_memory(std::max(bytes, held + held / 2), context.device);
  }
  return workspace.data;
}

void release_destroyed_graphs() {
  Graphs& all = graphs();
  if (!all.any_destroyed) return;
  std::vector<std::shared_ptr<Resources>> released;  // declared first, so destroyed after the unlock
  const std::lock_guard lock(all.mutex);
  released.swap(all.destroyed);
  all.any_destroyed = false;
}

void on_graph_destroyed(void (*notify)()) {
  const std::lock_guard lock(graphs().mutex);
  graphs().notify = notify;
}

}  // namespace opsmith
