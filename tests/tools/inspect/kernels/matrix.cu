// Each `faulty_*` kernel shows one finding, on the line marked with its kind. Its `mended_*` twin has none.
#include <cuda_fp16.h>

#include <cstdint>

// 64x8x16 on tiles in shared memory, given by their descriptors.
#define WGMMA(d, a, b)                                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;" \
               : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                                 \
               : "l"(a), "l"(b))

#define MMA_SYNC(d, a, b)                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
      "{%0,%1,%2,%3};"                                                                            \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                                \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <bool kScaleTooEarly = false>
__device__ __forceinline__ void multiply_tiles(float4* out, uint64_t a, uint64_t b, int steps) {
  float4 d = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) WGMMA(d, a + 8 * step + 2 * k, b + 8 * step + 2 * k);  // serialized-wgmma
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (kScaleTooEarly) {
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    } else {
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    }
    d.x *= 0.5f;
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  out[threadIdx.x] = d;
}

// Touches an accumulator while the last group is still in flight.
extern "C" __global__ void faulty_wgmma(float4* out, uint64_t a, uint64_t b, int steps) {
  multiply_tiles<true>(out, a, b, steps);
}

extern "C" __global__ void mended_wgmma(float4* out, uint64_t a, uint64_t b, int steps) {
  multiply_tiles(out, a, b, steps);
}

__device__ __forceinline__ void share_registers(float* out) {
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    out[threadIdx.x] = 1;
  }
}

extern "C" __global__ void faulty_setmaxnreg(float* out) {  // ignored-setmaxnreg
  share_registers(out);
}

extern "C" __global__ void __launch_bounds__(384, 1) mended_setmaxnreg(float* out) { share_registers(out); }

extern "C" __global__ void faulty_mma_sync(const uint4* a, const uint2* b, float4* out, int steps) {
  float4 d = {};
  for (int i = threadIdx.x; i < steps * 32; i += 32) {
    const uint4 x = a[i];
    const uint2 y = b[i];
    MMA_SYNC(d, x, y);  // slow-matrix-path
  }
  out[threadIdx.x] = d;
}

extern "C" __global__ void mended_mma_sync(float4* out, uint64_t a, uint64_t b, int steps) {
  multiply_tiles(out, a, b, steps);
}

struct alignas(8) Halves {
  __half at[4];
};

extern "C" __global__ void faulty_scalar_product(const Halves* a, const Halves* b, float* out, int steps) {
  float tile[16] = {};
  for (int k = 0; k < steps; ++k) {
    const Halves x = a[k * 16 + threadIdx.x];
    const Halves y = b[k * 16 + threadIdx.y];
#pragma unroll
    for (int i = 0; i < 16; ++i) tile[i] += float(x.at[i / 4]) * float(y.at[i % 4]);  // slow-matrix-path
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) out[i * 256 + threadIdx.y * 16 + threadIdx.x] = tile[i];
}

extern "C" __global__ void mended_scalar_product(float4* out, uint64_t a, uint64_t b, int steps) {
  multiply_tiles(out, a, b, steps);
}
