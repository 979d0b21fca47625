// Code that knows nothing of Opsmith.
#include <cstdint>

__global__ void square_kernel(const float* x, float* y, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * x[i];
}

void launch_square(const float* x, float* y, int64_t count, cudaStream_t stream) {
  square_kernel<<<(count + 255) / 256, 256, 0, stream>>>(x, y, count);
}
