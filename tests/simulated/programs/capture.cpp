// A C++ caller that captures a product, and drops all of its tensors before the capture ends.
#include <cuda_runtime_api.h>
#include <opsmith/opsmith.h>

using namespace opsmith;

extern "C" cudaGraph_t capture_product(Stream stream) {
  const Context context{.device = Device::cuda(1), .stream = stream};
  Tensor a = Tensor::empty({DType::float16, context.device, {255, 255}}, stream);
  OPSMITH_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  run(context, "matmul", {{"a", a}, {"b", a}}, "cute");
  a = {};
  cudaGraph_t graph = nullptr;
  OPSMITH_CUDA(cudaStreamEndCapture(stream, &graph));
  return graph;
}
