// Each `faulty_*` kernel shows one finding, on the line marked with its kind. Its `mended_*` twin has none.

template <class Function>
__device__ __forceinline__ void map_vectors(const float4* in, float4* out, int count, Function f) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += 256) {
    const float4 v = in[i];
    out[i] = {f(v.x), f(v.y), f(v.z), f(v.w)};
  }
}

extern "C" __global__ void faulty_narrow_copy(const float* in, float* out, int count) {
  for (int i = threadIdx.x; i < count; i += 256) out[i] = 2 * in[i];  // narrow-global-access
}

extern "C" __global__ void mended_narrow_copy(const float* in, float* out, int count) {
  map_vectors(reinterpret_cast<const float4*>(in), reinterpret_cast<float4*>(out), count / 4,
              [](float x) { return 2 * x; });
  for (int i = count / 4 * 4 + threadIdx.x; i < count; i += 256) out[i] = 2 * in[i];
}

extern "C" __global__ void faulty_narrow_neighbours(const float* in, float* out, int count) {
  float sum = 0;
  for (const float* p = in + 4 * threadIdx.x; p < in + count; p += 1024) {
    sum += p[0] * p[1] + p[2] * p[3];  // narrow-global-access
  }
  out[threadIdx.x] = sum;
}

extern "C" __global__ void mended_narrow_neighbours(const float4* in, float* out, int count) {
  float sum = 0;
  for (int i = threadIdx.x; i < count / 4; i += 256) {
    const float4 v = in[i];
    sum += v.x * v.y + v.z * v.w;
  }
  out[threadIdx.x] = sum;
}

__device__ __forceinline__ float sum_row(const float* row, int count) {
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += row[i];  // generic-load
  return sum;
}

extern "C" __global__ void faulty_generic_load(const float* in, float* out, int count) {
  __shared__ float cached[256];
  cached[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = sum_row(count <= 256 ? cached : in, count);
}

extern "C" __global__ void mended_generic_load(const float* in, float* out, int count) {
  __shared__ float cached[256];
  cached[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = count <= 256 ? sum_row(cached, count) : sum_row(in, count);
}

extern "C" __global__ void faulty_float64(const float4* in, float4* out, int count) {
  map_vectors(in, out, count, [](float x) -> float { return x * 0.1; });  // float64-in-loop
}

extern "C" __global__ void mended_float64(const float4* in, float4* out, int count) {
  map_vectors(in, out, count, [](float x) { return x * 0.1f; });
}

extern "C" __global__ void faulty_float_division(const float4* in, float4* out, int count, float norm) {
  map_vectors(in, out, count, [=](float x) { return x / norm; });  // slow-division
}

extern "C" __global__ void mended_float_division(const float4* in, float4* out, int count, float norm) {
  const float inverse = 1 / norm;
  map_vectors(in, out, count, [=](float x) { return x * inverse; });
}

extern "C" __global__ void faulty_integer_division(const float4* in, float4* out, long count, long width) {
  for (long i = threadIdx.x; i < count; i += 256) out[i] = in[i % width];  // slow-division
}

extern "C" __global__ void mended_integer_division(const float4* in, float4* out, long count, long width) {
  const long step = 256 % width;
  long column = threadIdx.x % width;
  for (long i = threadIdx.x; i < count; i += 256) {
    out[i] = in[column];
    column += column + step < width ? step : step - width;
  }
}
