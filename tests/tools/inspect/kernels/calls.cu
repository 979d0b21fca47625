// Functions that aren't inlined save registers for their callers. Only `sum_columns` spills.

__device__ __noinline__ float tree_product(const float* values, int depth) {  // NOLINT(misc-no-recursion)
  if (depth <= 0) return *values;
  return tree_product(values, depth - 1) * values[depth] + tree_product(values + 1, depth - 2);
}

__device__ __noinline__ float sum_columns(const float* values, int count) {
  float sums[40] = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int j = 0; j < 40; ++j) sums[j] += __ldg(values + (i * 40 + j) * 256 + threadIdx.x);  // spill
  }
  float product = 1;
#pragma unroll
  for (const float sum : sums) product *= sum;
  return product;
}

extern "C" __global__ void saves_in_recursion(float* x, int count) {
  x[threadIdx.x] = tree_product(x, count);
}

extern "C" __global__ void __launch_bounds__(1024, 2) spills_in_a_call(const float* x, float* y, int count) {
  y[threadIdx.x] = sum_columns(x, count);
}

extern "C" __global__ void __launch_bounds__(1024, 2)
    spills_through_a_pointer(const float* x, float* y, int count) {
  float (*volatile const functions[])(const float*, int) = {tree_product, sum_columns};
  y[threadIdx.x] = functions[count & 1](x, count);
}
