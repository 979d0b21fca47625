// Each `faulty_*` kernel shows one finding, on the line marked with its kind. Its `mended_*` twin has none.

template <bool kKeepHistory>
__device__ __forceinline__ float sum_of_products(const float4* in) {
  volatile float history[64];
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < 64; ++i) {
    const float4 value = in[i * 256 + threadIdx.x];
    if (kKeepHistory) history[i] = value.x;  // dead-local-store
    sum += value.x * value.y + value.z * value.w;
  }
  return sum;
}

extern "C" __global__ void faulty_dead_store(const float4* in, float* out) {
  out[threadIdx.x] = sum_of_products<true>(in);
}

extern "C" __global__ void mended_dead_store(const float4* in, float* out) {
  out[threadIdx.x] = sum_of_products<false>(in);
}

// The dead stores share their frame with an array that is read afterwards.
extern "C" __global__ void dead_store_beside_live_array(const float4* in, float* out, int pick) {
  float table[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) table[i] = out[i * 256 + threadIdx.x];
  const float sum = sum_of_products<true>(in);
  out[threadIdx.x] = sum * table[(pick + static_cast<int>(sum)) & 15];
}

extern "C" __global__ void faulty_local_array(const int4* in, int* out, int count) {
  int bins[16] = {};
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += 256) {
    const int4 value = in[i];
    bins[value.x & 15] += value.y + value.z + value.w;  // local-array
  }
#pragma unroll
  for (int bin = 0; bin < 16; ++bin) out[bin * 256 + threadIdx.x] = bins[bin];
}

extern "C" __global__ void mended_local_array(const int4* in, int* out, int count) {
  __shared__ int bins[16][256];
#pragma unroll
  for (int bin = 0; bin < 16; ++bin) bins[bin][threadIdx.x] = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += 256) {
    const int4 value = in[i];
    bins[value.x & 15][threadIdx.x] += value.y + value.z + value.w;
  }
#pragma unroll
  for (int bin = 0; bin < 16; ++bin) out[bin * 256 + threadIdx.x] = bins[bin][threadIdx.x];
}

__device__ __forceinline__ void sum_columns(const float4* in, float4* out, int count) {
  float4 sums[12] = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int j = 0; j < 12; ++j) {
      const float4 v = in[(i * 12 + j) * blockDim.x + threadIdx.x];
      sums[j] = {sums[j].x + v.x, sums[j].y + v.y, sums[j].z + v.z, sums[j].w + v.w};  // register-spill
    }
  }
#pragma unroll
  for (int j = 0; j < 12; ++j) out[j * blockDim.x + threadIdx.x] = sums[j];
}

// Two blocks of 1024 threads leave each thread 32 registers, for 48 sums.
extern "C" __global__ void __launch_bounds__(1024, 2) faulty_spill(const float4* in, float4* out, int count) {
  sum_columns(in, out, count);
}

extern "C" __global__ void __launch_bounds__(256) mended_spill(const float4* in, float4* out, int count) {
  sum_columns(in, out, count);
}
