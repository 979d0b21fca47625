// swiglu(gate, up) = silu(gate) * up, with broadcasting and any strides. The CPU and the GPU share the code.
#include <opsmith/activation.h>
#include <opsmith/element.h>
#include <opsmith/kernel.h>

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout &gate = problem["gate"], &up = problem["up"];
  Dims shape;
  expect(broadcast(gate.shape, up.shape, shape), "gate has shape ", gate.shape, " and up has shape ",
         up.shape, ", which don't broadcast");
  expect<WrongType>(up.dtype == gate.dtype, "up has dtype ", up.dtype, ", but gate has dtype ", gate.dtype);
  return {.outputs = {Layout(gate.dtype, gate.device, shape)}, .flops = 5.0 * shape.product()};
}
// `in_place` lets a caller pass out=gate.
const Operator op("swiglu", {input("gate").in_place(), input("up").in_place()}, describe);

/// One tensor, seen as having the result's shape.
struct Operand {
  Operand(const TensorView& view, const Dims& shape)
      : data(view.data),
        strides(view.broadcast_strides(shape)),
        dense(view.shape == shape && view.contiguous()) {}

  /// Where the result's element `index` lies in this tensor.
  __host__ __device__ int64_t offset(const Dims& shape, int64_t index) const {
    if (dense) return index;  // 64-bit division is slow
    int64_t offset = 0;
    for (int axis = shape.size() - 1; axis >= 0; index /= shape[axis--]) {
      offset += index % shape[axis] * strides[axis];
    }
    return offset;
  }

  void* data;
  Dims strides;
  bool dense;
};

struct Job {
  explicit Job(const Call& call)
      : dtype(call["out"].dtype),
        shape(call["out"].shape),
        count(shape.product()),
        gate(call["gate"], shape),
        up(call["up"], shape),
        out(call["out"], shape) {}

  __host__ __device__ void operator()(int64_t i) const {
    const float opened = activate(Activation::silu, load_as<float>(gate.data, dtype, gate.offset(shape, i)));
    store_as(out.data, dtype, out.offset(shape, i),
             opened * load_as<float>(up.data, dtype, up.offset(shape, i)));
  }

  DType dtype;
  Dims shape;
  int64_t count;
  Operand gate, up, out;
};

// Without __grid_constant__, indexing the strides would copy the whole argument to local memory.
__global__ void for_each_element(const __grid_constant__ Job job) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < job.count) job(i);
}

struct Swiglu : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    const DType dtype = problem["gate"].dtype;
    require(dtype == DType::float32 || is_half(dtype), "it takes float32 and half types, not ", dtype);
    offers.add();
  }

  void run(const Context& context, const Call& call) const override {
    const Job job(call);
    if (context.device.is_cuda()) {
      for_each_element<<<ceil_div(job.count, 256), 256, 0, context.stream>>>(job);
    } else {
      for (int64_t i = 0; i < job.count; ++i) job(i);
    }
  }
};
const KernelOf<Swiglu> on_cpu({.name = "cpu", .operators = "swiglu", .device = DeviceKind::cpu});
const KernelOf<Swiglu> on_gpu({.name = "cuda", .operators = "swiglu"});
