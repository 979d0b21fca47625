// An ordinary PyTorch extension, which knows nothing of Opsmith. Its reference is in silu_and_mul.py.
//
//   opsmith check examples/bring/silu_and_mul.cu

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

namespace {

constexpr int kThreads = 256;

/// Each row of x holds the gate's `width` elements, and then those that it multiplies.
template <class T>
__host__ __device__ T element(const T* x, int64_t index, int64_t width) {
  const T* place = x + index + index / width * width;
  const at::opmath_type<T> gate = place[0];
  const at::opmath_type<T> up = place[width];
  return static_cast<T>(gate / (1 + std::exp(-gate)) * up);
}

template <class T>
__global__ void silu_and_mul_kernel(T* out, const T* x, int64_t count, int64_t width) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) out[index] = element(x, index, width);
}

template <class T>
void launch(const at::Tensor& out, const at::Tensor& x) {
  T* results = out.data_ptr<T>();
  const T* values = x.const_data_ptr<T>();
  const int64_t count = out.numel();
  const int64_t width = out.size(-1);
  if (x.is_cpu()) {
    for (int64_t index = 0; index < count; ++index) results[index] = element(values, index, width);
  } else if (count > 0) {
    const c10::cuda::CUDAGuard guard(x.device());
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    silu_and_mul_kernel<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(results, values, count,
                                                                                    width);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
}

void silu_and_mul(at::Tensor& out, const at::Tensor& x) {
  TORCH_CHECK(out.dim() > 0 && out.is_contiguous() && out.device() == x.device(),
              "out must be contiguous, and on the device of x");
  std::vector<int64_t> doubled = out.sizes().vec();
  doubled.back() *= 2;
  TORCH_CHECK(x.sizes() == doubled, "x must be twice as wide as out");
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "silu_and_mul",
                                  [&] { launch<scalar_t>(out, x.contiguous()); });
}

}  // namespace

TORCH_LIBRARY(bring, library) {
  library.def("silu_and_mul(Tensor(a!) out, Tensor x) -> ()");
  library.impl("silu_and_mul", c10::kCPU, &silu_and_mul);
  library.impl("silu_and_mul", c10::kCUDA, &silu_and_mul);
}
