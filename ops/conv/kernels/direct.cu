// The general GPU kernel: slow, but it takes every call, and the tuner checks the others against it.
#include <algorithm>

#include "../direct.h"

namespace opsmith::conv {
namespace {

constexpr int kThreads = 256;
constexpr int kParts = 8;  // threads that share an element of a weight gradient
constexpr int64_t kMaxBlocks = 1 << 20;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) conv_direct(const __grid_constant__ Direct direct) {
  __shared__ Total<T> partials[kThreads];
  for (int64_t first = int64_t{blockIdx.x} * blockDim.x; first < direct.elements();
       first += int64_t{gridDim.x} * blockDim.x) {
    const bool inside = first + threadIdx.x < direct.elements();
    const Coordinate place = direct.place(first + threadIdx.x);
    partials[threadIdx.y * blockDim.x + threadIdx.x] =
        inside ? direct.sum<T>(place, threadIdx.y, blockDim.y) : 0;
    __syncthreads();
    if (inside && threadIdx.y == 0) {
      Total<T> total = 0;
      for (int part = 0; part < blockDim.y; ++part) total += partials[part * blockDim.x + threadIdx.x];
      direct.finish<T>(place, total);
    }
    __syncthreads();
  }
}

class DirectConv : public Plan {
 public:
  explicit DirectConv(const Problem& problem) : conv_(problem) {}

  void run(const Context& context, const Call& call) const override {
    const Direct direct(conv_, call);
    const int parts = conv_.direction == Direction::grad_weight ? kParts : 1;
    const dim3 block(kThreads / parts, parts);
    const int64_t blocks = std::min(ceil_div(direct.elements(), block.x), kMaxBlocks);
    visit_factor(conv_.dtype, [&]<class T>(std::type_identity<T>) {
      conv_direct<T><<<blocks, block, 0, context.stream>>>(direct);
    });
    OPSMITH_CUDA(cudaGetLastError());
  }

 private:
  Convolution conv_;
};

const KernelOf<DirectConv> kernel(
    {.name = "cuda.direct", .operators = kAllOperators, .rank = 100, .baseline = true});

}  // namespace
}  // namespace opsmith::conv
