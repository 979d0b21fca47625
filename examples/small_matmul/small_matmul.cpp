// small_matmul(a, b) multiplies batches of tiny matrices, such as the 4x4 transforms of a point cloud.
// Its CUDA kernel is generated for the sizes and strides of each problem, so this file needs no nvcc.
#include <opsmith/cuda/launch.h>
#include <opsmith/element.h>
#include <opsmith/kernel.h>

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout &a = problem["a"], &b = problem["b"];
  expect(a.rank() == 3 && b.rank() == 3 && a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1],
         "a has shape ", a.shape, " and b has shape ", b.shape,
         ", but they must be [batch, M, K] and [batch, K, N]");
  expect<WrongType>(b.dtype == a.dtype, "b has dtype ", b.dtype, ", but a has dtype ", a.dtype);
  return {.outputs = {Layout(a.dtype, a.device, {a.shape[0], a.shape[1], b.shape[2]})},
          .flops = 2.0 * a.numel() * b.shape[2]};
}
const Operator op("small_matmul", {input("a"), input("b")}, describe);

struct SmallMatmul : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    const Layout &a = problem["a"], &b = problem["b"];
    require(a.dtype == DType::float32 || is_half(a.dtype), "it takes float32 and half types, not ", a.dtype);
    require(a.shape[1] <= 32 && a.shape[2] <= 32 && b.shape[2] <= 32, "a has shape ", a.shape,
            " and b has shape ", b.shape, ", but M, N and K must be at most 32");
    offers.add();
  }
};

// Each thread computes one element. The loop unrolls and the divisions become multiplications, because the
// sizes are constants. The batch size is an argument, so one compilation serves every batch size.
constexpr const char* kKernel = R"(
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T>
__global__ void small_matmul(const T* a, const T* b, T* out, long long count) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const long long batch = index / (M * N), m = index / N % M, n = index % N;
  float sum = 0;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    sum += static_cast<float>(a[a_offset(batch, m, k)]) * static_cast<float>(b[b_offset(batch, k, n)]);
  }
  out[out_offset(batch, m, n)] = static_cast<T>(sum);
}
)";

struct Generated : SmallMatmul {
  Generated(const Problem& problem, Planner& planner) {
    const Layout &a = problem["a"], &b = problem["b"];
    Text source("constexpr int M = ", a.shape[1], ", N = ", b.shape[2], ", K = ", a.shape[2], ";\n");
    for (const char* name : {"a", "b", "out"}) {
      const Dims& strides = problem[name].strides;
      source.add("__device__ long long ", name,
                 "_offset(long long i, long long j, long long k) { return i * ", strides[0], " + j * ",
                 strides[1], " + k * ", strides[2], "; }\n");
    }
    const char* type = a.dtype == DType::float32   ? "float"
                       : a.dtype == DType::float16 ? "__half"
                                                   : "__nv_bfloat16";
    kernel = planner.compile(source.add(kKernel).c_str(), Text("small_matmul<", type, ">").c_str());
  }

  void run(const Context& context, const Call& call) const override {
    const long long count = call["out"].numel();
    device::launch(context, {ceil_div(count, 256), 256}, kernel, call["a"].data, call["b"].data,
                   call["out"].data, count);
  }

  CompiledKernel kernel;
};
const KernelOf<Generated> on_gpu({.name = "cuda", .operators = "small_matmul"});

struct OnCpu : SmallMatmul {
  void run(const Context&, const Call& call) const override {
    const TensorView &a = call["a"], &b = call["b"], &out = call["out"];
    const auto offset = [](const Layout& x, int64_t i, int64_t j, int64_t k) {
      return i * x.strides[0] + j * x.strides[1] + k * x.strides[2];
    };
    const int64_t rows = out.shape[1], columns = out.shape[2];
    for (int64_t index = 0; index < out.numel(); ++index) {
      const int64_t batch = index / (rows * columns), m = index / columns % rows, n = index % columns;
      float sum = 0;
      for (int64_t k = 0; k < a.shape[2]; ++k) {
        sum += load_as<float>(a.data, a.dtype, offset(a, batch, m, k)) *
               load_as<float>(b.data, b.dtype, offset(b, batch, k, n));
      }
      store_as(out.data, out.dtype, offset(out, batch, m, n), sum);
    }
  }
};
const KernelOf<OnCpu> on_cpu({.name = "cpu", .operators = "small_matmul", .device = DeviceKind::cpu});
