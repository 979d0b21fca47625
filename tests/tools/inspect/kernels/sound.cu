// Kernels that resemble faulty ones and are fine: none may have a finding.
#include <cuda_fp16.h>

#include <cstdio>

extern "C" __global__ void division_in_the_tile_loop(const float4* in, float* out, const int* widths,
                                                     int tiles) {
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int width = widths[tile];
    float sum = 0;
    for (int i = threadIdx.x; i < width; i += 256) {
      const float4 v = in[tile / width + i];
      sum += v.x * v.y + v.z * v.w;
    }
    out[tile * 256 + threadIdx.x] = sum / static_cast<float>(width);
  }
}

extern "C" __global__ void guarded_edge(const float4* in, float4* out, int count, int edge) {
  for (int i = threadIdx.x; i < count; i += 256) {
    float4 v = in[i];
    if (i >= edge) v.x = static_cast<float>(edge / (i + 1)) / v.y;  // NOLINT(bugprone-integer-division)
    out[i] = v;
  }
}

extern "C" __global__ void sine_with_its_slow_path(float4* data, int count) {
  for (int i = threadIdx.x; i < count; i += 256) {
    const float4 v = data[i];
    data[i] = {sinf(v.x), cosf(v.y), v.z, v.w};
  }
}

extern "C" __global__ void float64_throughout(double2* data, int count) {
  for (int i = threadIdx.x; i < count; i += 256) data[i] = {exp(data[i].x) / data[i].y, tanh(log(data[i].y))};
}

extern "C" __global__ void printf_arguments(const int* values) {
  if (values[threadIdx.x] < 0) printf("%d is negative in thread %d\n", values[threadIdx.x], threadIdx.x);
}

// Reuses both operands, like a matrix product, but has no use for tensor cores.
extern "C" __global__ void stencil(const __half* in, const __half* weights, float* out, int rows) {
  float sums[8] = {};
  for (int row = 0; row < rows; ++row) {
#pragma unroll
    for (int tap = 0; tap < 7; ++tap) {
#pragma unroll
      for (int x = 0; x < 8; ++x) {
        sums[x] += float(in[(row * 14 + x + tap) * 256 + threadIdx.x]) *
                   float(weights[(row * 7 + tap) * 256 + threadIdx.x]);
      }
    }
  }
#pragma unroll
  for (int x = 0; x < 8; ++x) out[x * 256 + threadIdx.x] = sums[x];
}
