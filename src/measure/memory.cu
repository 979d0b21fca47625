#include <algorithm>
#include <cstring>

#include "core/overlap.h"
#include "measure/memory.h"
#include "opsmith/error.h"

namespace opsmith::measure {
namespace {

constexpr int kThreads = 256;

__global__ void read_kernel(uint4* words, int64_t count) {
  unsigned seen = 0;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 word = words[i];
    seen |= word.x | word.y | word.z | word.w;
  }
  if (seen) words->x = 0;  // never happens, but keeps the reads
}

}  // namespace

void set_bytes(const TensorView& tensor, uint8_t byte, Stream stream) {
  const Span span = span_of(tensor);
  if (span.bytes() == 0) return;
  char* first = tensor.as<char>() + span.begin;
  if (tensor.device.is_cuda()) {
    OPSMITH_CUDA(cudaMemsetAsync(first, byte, span.bytes(), stream));
  } else {
    std::memset(first, byte, span.bytes());
  }
}

void read_through_cache(const TensorView& zeros, Stream stream) {
  const int64_t count = zeros.bytes() / static_cast<int64_t>(sizeof(uint4));
  const int64_t resident = int64_t{8} * gpu(zeros.device).multiprocessors;
  read_kernel<<<std::min(ceil_div(count, kThreads), resident), kThreads, 0, stream>>>(zeros.as<uint4>(),
                                                                                      count);
  OPSMITH_CUDA(cudaGetLastError());
}

}  // namespace opsmith::measure
