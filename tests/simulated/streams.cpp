// Streams, events, captures and graphs.
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "runtime.h"

using namespace simulated;

struct CUuserObject_st {
  std::shared_ptr<void> owned;
};

struct CUgraph_st {
  size_t nodes = 0;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  int id;
  int gpu;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();  ///< null once it is invalidated
  std::set<cudaStream_t> streams;
  std::set<cudaStream_t> unjoined;
};

}  // namespace

struct CUstream_st {
  int id;
  int gpu;
  bool blocking;
  std::shared_ptr<Capture> capture;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;  ///< where it was last recorded
  std::weak_ptr<Capture> capture;
};

namespace {

auto& captures = *new std::set<Capture*>;
int last_id = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

CUstream_st& resolve(cudaStream_t stream) {
  static auto* const legacy = new CUstream_st[kGpus]{{0, 0, true}, {0, 1, true}};
  thread_local cudaStream_t per_thread[kGpus] = {};
  const int gpu = Entry().gpu;
  if (!stream || stream == cudaStreamLegacy) return legacy[gpu];
  if (stream != cudaStreamPerThread) return *stream;
  if (!per_thread[gpu]) per_thread[gpu] = new CUstream_st{++last_id, gpu, true};
  return *per_thread[gpu];
}

/// Invalidates the captures that `conflicts` picks, and fails if there are any.
template <class Conflicts>
cudaError_t invalidate(const std::string& cause, const Conflicts& conflicts) {
  cudaError_t status = cudaSuccess;
  for (Capture* capture : captures) {
    if (!conflicts(*capture)) continue;
    capture->graph.reset();
    status = fail(cudaErrorStreamCaptureUnsupported, cause + " invalidated a capture");
  }
  return status;
}

cudaError_t invalidate_own(const std::string& cause, const CUstream_st& stream) {
  return invalidate(cause, [&](const Capture& capture) { return &capture == stream.capture.get(); });
}

/// The legacy stream implicitly waits for its GPU's blocking streams.
bool waits_for(const CUstream_st& stream, const Capture& capture) {
  for (const CUstream_st* captured : capture.streams) {
    if (stream.id == 0 && captured->gpu == stream.gpu && captured->blocking) return true;
  }
  return false;
}

cudaError_t check_legacy(const CUstream_st& stream) {
  return invalidate("the legacy stream", [&](const Capture& capture) { return waits_for(stream, capture); });
}

}  // namespace

cudaError_t simulated::check_unsafe(const char* call) {
  return invalidate(call, [](const Capture& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed)
      return false;
    return capture.thread == std::this_thread::get_id() ||
           (thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal);
  });
}

bool simulated::is_captured(cudaStream_t stream) { return resolve(stream).capture != nullptr; }

cudaError_t simulated::enqueue(cudaStream_t handle, const char* kind, const std::string& fields) {
  const Entry entry;
  const CUstream_st& stream = resolve(handle);
  if (stream.gpu != entry.gpu) return fail(cudaErrorInvalidResourceHandle, "the stream is another GPU's");
  if (const cudaError_t error = check_legacy(stream)) return error;
  if (stream.capture) {
    if (!stream.capture->graph) return fail(cudaErrorStreamCaptureInvalidated, "the capture is invalid");
    ++stream.capture->graph->nodes;
  }
  record(kind, entry.gpu, field("stream", stream.id) + field("captured", stream.capture != nullptr) + fields);
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -1, cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const Entry entry;
  *stream = new CUstream_st{++last_id, entry.gpu, !(flags & cudaStreamNonBlocking)};
  record("stream", entry.gpu, field("stream", last_id));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Entry entry;
  const CUstream_st& stream = resolve(handle);
  record("synchronize", stream.gpu, field("what", "stream") + field("stream", stream.id));
  if (const cudaError_t error = invalidate_own("cudaStreamSynchronize", stream)) return error;
  if (const cudaError_t error = check_legacy(stream)) return error;
  return check_unsafe("cudaStreamSynchronize");
}

cudaError_t cudaDeviceSynchronize() {
  const Entry entry;
  record("synchronize", entry.gpu, field("what", "device"));
  return invalidate("cudaDeviceSynchronize",
                    [&](const Capture& capture) { return capture.gpu == entry.gpu; });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t, void*) {
  return enqueue(stream, "callback");
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  const Entry entry;
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Entry entry;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Entry entry;
  *event = {&resolve(stream), resolve(stream).capture};
  return check_legacy(*event->stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Entry entry;
  if (const auto captured = event->capture.lock())
    return invalidate("asking about a captured event",
                      [&](const Capture& each) { return &each == &*captured; });
  return check_unsafe("cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  record("synchronize", Entry().gpu, field("what", "event"));
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return *milliseconds = 1, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const Entry entry;
  CUstream_st& stream = resolve(handle);
  if (!event->stream) return cudaSuccess;
  record("wait", stream.gpu, field("stream", stream.id) + field("source", event->stream->id));
  const std::shared_ptr<Capture> capture = event->capture.lock();
  if (stream.capture && stream.capture != capture) return invalidate_own("an uncaptured event", stream);
  if (!capture) return check_legacy(stream);
  if (stream.capture) capture->unjoined.erase(event->stream);
  if (capture->streams.insert(&stream).second) capture->unjoined.insert(&stream);
  stream.capture = capture;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const Entry entry;
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const Entry entry;
  CUstream_st& stream = resolve(handle);
  if (stream.id == 0 || stream.capture) return fail(cudaErrorIllegalState, "the stream can't be captured");
  stream.capture = std::make_shared<Capture>(Capture{.id = ++last_id, .gpu = stream.gpu, .mode = mode});
  stream.capture->streams.insert(&stream);
  captures.insert(stream.capture.get());
  record("capture", stream.gpu, field("stream", stream.id));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Entry entry;
  const std::shared_ptr<Capture> capture = resolve(handle).capture;
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState, "the stream isn't being captured");
  captures.erase(capture.get());
  for (cudaStream_t stream : capture->streams) stream->capture.reset();
  if (!capture->graph) return fail(cudaErrorStreamCaptureInvalidated, "the capture is invalid");
  if (!capture->unjoined.empty()) return fail(cudaErrorStreamCaptureUnjoined, "a stream never rejoined");
  return *graph = capture->graph.release(), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  const Entry entry;
  const CUstream_st& stream = resolve(handle);
  for (const Capture* capture : captures) {
    if (waits_for(stream, *capture)) return cudaErrorStreamCaptureImplicit;
  }
  *status = cudaStreamCaptureStatusNone;
  if (!stream.capture) return cudaSuccess;
  *status = stream.capture->graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusInvalidated;
  if (id) *id = stream.capture->id;
  if (graph) *graph = stream.capture->graph.get();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned,
                                 unsigned) {
  // The destructor runs on a thread of CUDA's. It would deadlock here if it broke the rule and called CUDA.
  *object = new CUuserObject_st{{data, [destroy](void* owned) { std::thread(destroy, owned).join(); }}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned flags) {
  const Entry entry;
  graph->objects.push_back(object->owned);
  if (flags & cudaGraphUserObjectMove) delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->nodes, cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return cudaGraphInstantiate(executable, graph);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return enqueue(stream, "replay"); }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Entry entry;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  const Entry entry;
  delete executable;
  return cudaSuccess;
}
}
