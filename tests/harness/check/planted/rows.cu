// Four operators on rows, each with an honest kernel and one for every fault that users often make, and a
// sum of batches that forgets one way to broadcast.
#include <cuda_fp16.h>
#include <opsmith/element.h>
#include <opsmith/kernel.h>

using namespace opsmith;

namespace {

enum class Kind : uint8_t { softmax, log_softmax, layer_norm, rms_norm };
enum class Fault : uint8_t {
  none,
  contiguous,
  aligned,
  tail,
  half_sums,
  one_pass,
  zero_start,
  stand_in,
  stale_shared,
  no_barrier,
  narrow_offsets
};

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

struct Rows {
  const void* x;
  void* out;
  DType dtype;
  int64_t width, row_stride, column_stride;
  Kind kind;
};

__shared__ volatile float partial[kWarps + 1];

template <Fault kFault, class Combine>
__device__ float over_block(float value, Combine combine) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
  for (int i = 1; i < kWarps + (kFault == Fault::stale_shared); ++i) value = combine(value, partial[i]);
  if (kFault != Fault::no_barrier) __syncthreads();
  return value;
}

template <Fault kFault>
__global__ void normalize(Rows a) {
  const auto start = [&](int64_t stride) {
    const int64_t offset = blockIdx.x * stride;
    return kFault == Fault::narrow_offsets ? static_cast<int32_t>(offset) : offset;
  };
  const auto x = [&](int64_t i) {
    return load_as<float>(a.x, a.dtype, start(a.row_stride) + i * a.column_stride);
  };
  const int64_t counted = kFault == Fault::tail ? a.width / 4 * 4 : a.width;
  const auto sum = [&](auto term) {
    float total = 0;
    if constexpr (kFault == Fault::half_sums) {
      for (int64_t i = 0; i < counted; ++i) total = __half2float(__float2half(total + term(i)));
      return total;
    } else {
      for (int64_t i = threadIdx.x; i < counted; i += kThreads) total += term(i);
      return over_block<kFault>(total, [](float p, float q) { return p + q; });
    }
  };
  const auto write = [&](auto value) {
    for (int64_t i = threadIdx.x; i < a.width; i += kThreads)
      store_as(a.out, a.dtype, start(a.width) + i, value(i));
  };

  if (a.kind == Kind::softmax || a.kind == Kind::log_softmax) {
    float top = kFault == Fault::zero_start ? 0 : kFault == Fault::stand_in ? -1e30F : -INFINITY;
    for (int64_t i = threadIdx.x; i < a.width; i += kThreads) top = fmaxf(top, x(i));
    top = over_block<kFault>(top, [](float p, float q) { return fmaxf(p, q); });
    const float total = sum([&](int64_t i) { return expf(x(i) - top); });
    write([&](int64_t i) {
      return a.kind == Kind::softmax ? expf(x(i) - top) / total : x(i) - top - logf(total);
    });
  } else {
    const float mean = sum([&](int64_t i) { return a.kind == Kind::layer_norm ? x(i) : 0; }) / a.width;
    const float shift = kFault == Fault::one_pass ? 0 : mean;
    float variance = sum([&](int64_t i) { return (x(i) - shift) * (x(i) - shift); }) / a.width;
    if (kFault == Fault::one_pass) variance -= mean * mean;
    write([&](int64_t i) { return (x(i) - mean) / sqrtf(variance + 1e-5F); });
  }
}

template <Kind kKind, Fault kFault>
struct Normalize : Plan {
  void run(const Context& context, const Call& call) const override {
    const TensorView& x = call["x"];
    Rows rows{x.data, call["out"].data, x.dtype, x.shape[1], x.strides[0], x.strides[1], kKind};
    if (kFault == Fault::contiguous) rows.row_stride = rows.width, rows.column_stride = 1;
    if (kFault == Fault::aligned)
      rows.x = static_cast<const char*>(x.data) - reinterpret_cast<uintptr_t>(x.data) % 16;
    normalize<kFault><<<x.shape[0], kThreads, 0, context.stream>>>(rows);
  }
};

Result describe(const Problem& problem) {
  const Layout& x = problem["x"];
  expect(x.shape.size() == 2, "x must be a matrix");
  return {.outputs = {Layout(x.dtype, x.device, x.shape)}};
}

__global__ void add_batches(const void* x, const void* y, void* out, DType dtype, int64_t size,
                            int64_t x_step, int64_t y_step) {
  for (int64_t i = threadIdx.x; i < size; i += kThreads) {
    const float sum =
        load_as<float>(x, dtype, blockIdx.x * x_step + i) + load_as<float>(y, dtype, blockIdx.x * y_step + i);
    store_as(out, dtype, blockIdx.x * size + i, sum);
  }
}

/// It remembers that y may have a batch of 1, and forgets that x may.
struct AddBatches : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["x"].contiguous() && problem["y"].contiguous(), "an operand isn't contiguous");
    offers.add({});
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView &y = call["y"], &out = call["out"];
    const int64_t size = out.shape[1] * out.shape[2];
    add_batches<<<out.shape[0], kThreads, 0, context.stream>>>(call["x"].data, y.data, out.data, out.dtype,
                                                               size, size, y.shape[0] == 1 ? 0 : size);
  }
};

const Operator add("planted_add", {input("x"), input("y")}, [](const Problem& problem) {
  const Layout &x = problem["x"], &y = problem["y"];
  return Result{.outputs = {Layout(x.dtype, x.device, x.shape[0] == 1 ? y.shape : x.shape)}};
});
const KernelOf<AddBatches> broadcast({.name = "broadcast", .operators = "planted_add"});

template <Kind kKind>
struct Planted {
  template <Fault kFault>
  using With = KernelOf<Normalize<kKind, kFault>>;

  const char* name;
  Operator op{name, {input("x")}, describe};
  With<Fault::none> honest{{.name = "honest", .operators = name}};
  With<Fault::contiguous> contiguous{{.name = "contiguous", .operators = name}};
  With<Fault::aligned> aligned{{.name = "aligned", .operators = name}};
  With<Fault::tail> tail{{.name = "tail", .operators = name}};
  With<Fault::half_sums> half_sums{{.name = "half_sums", .operators = name}};
  With<Fault::one_pass> one_pass{{.name = "one_pass", .operators = name}};
  With<Fault::zero_start> zero_start{{.name = "zero_start", .operators = name}};
  With<Fault::stand_in> stand_in{{.name = "stand_in", .operators = name}};
  With<Fault::stale_shared> stale_shared{{.name = "stale_shared", .operators = name}};
  With<Fault::no_barrier> no_barrier{{.name = "no_barrier", .operators = name}};
  With<Fault::narrow_offsets> narrow_offsets{{.name = "narrow_offsets", .operators = name}};
};

const Planted<Kind::softmax> softmax{"planted_softmax"};
const Planted<Kind::log_softmax> log_softmax{"planted_log_softmax"};
const Planted<Kind::layer_norm> layer_norm{"planted_layer_norm"};
const Planted<Kind::rms_norm> rms_norm{"planted_rms_norm"};

}  // namespace
