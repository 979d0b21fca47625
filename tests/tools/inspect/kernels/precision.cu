// A `stray_*` kernel promotes fp32 by accident, on the marked line. A `double_*` kernel has float64 data.

#define EACH_ELEMENT _Pragma("unroll 1") for (int i = threadIdx.x; i < count; i += 256)

extern "C" __global__ void double_with_float_scalar(double* x, int count, float shift) {
  EACH_ELEMENT x[i] = x[i] * x[i] + shift;
}

extern "C" __global__ void double_with_float_weights(double2* x, const float2* weights, int count) {
  EACH_ELEMENT x[i] = {x[i].x * weights[i].x, x[i].y * weights[i].y};
}

extern "C" __global__ void double_with_float_function(double* x, int count) {
  EACH_ELEMENT x[i] *= __expf(static_cast<float>(x[i]));
}

extern "C" __global__ void double_with_coordinates(const double* x, double* y, int count, double scale) {
  EACH_ELEMENT y[i] += x[static_cast<int>((static_cast<float>(i) + 0.5f) * scale)];
}

extern "C" __global__ void double_result(const float4* x, double* sums, int count) {
  double sum = 0;
  EACH_ELEMENT sum += x[i].x;
  sums[threadIdx.x] = sum;
}

extern "C" __global__ void double_sine(double* x, int count) { EACH_ELEMENT x[i] = sin(x[i]); }

extern "C" __global__ void stray_comparison(float2* x, int count) {
  EACH_ELEMENT x[i] = {x[i].x > 0.1 ? x[i].y : 0, x[i].x};  // stray
}

extern "C" __global__ void stray_under_a_predicate(float* x, int count, int edge) {
  EACH_ELEMENT {
    const float value = x[i];
    if (i < edge) x[i] = static_cast<float>(value * 0.1);  // stray
  }
}

// The sine loads its float64 coefficients, which are not the kernel's data.
extern "C" __global__ void stray_sine(float* x, int count) {
  EACH_ELEMENT x[i] = static_cast<float>(sin(i * 0.1));  // stray
}

extern "C" __global__ void stray_beside_a_double(float* x, double* calls, int count) {
  EACH_ELEMENT x[i] = static_cast<float>(x[i] * 0.1);  // stray
  *calls += 1;
}
