// out = c + the sum of each row of x, by kernels of known speed, some of them wrong, on both devices.
#include <cuda_runtime.h>
#include <opsmith/element.h>
#include <opsmith/kernel.h>
#include <time.h>

namespace {

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout& x = problem["x"];
  expect(x.rank() == 2 && problem["c"].shape == Dims{x.shape[0]}, "x must be [m, k] and c [m]");
  return {.outputs = {Layout(x.dtype, x.device, {x.shape[0]})}, .flops = static_cast<double>(x.numel())};
}

const Operator contest{
    "contest", {input("c").in_place(), input("x"), input("rows").optional(), precision()}, describe};

enum Fault : int {
  none,
  drops_tail,
  skips_row,
  trusts_workspace,
  changes_input,
  rounds_inputs,
  throws,
  misreads_index_7
};

double now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) * 1e-3;
}

struct Work {
  TensorView c, x, out;
  const int32_t* rows;
  const float* workspace;
  int fault;

  OPSMITH_HOST_DEVICE void sum_row(int64_t row) const {
    if (fault == skips_row && row == x.shape[0] - 1) return;
    const int64_t index = rows ? rows[row] : row;
    const int64_t first = (fault == misreads_index_7 && index == 7 ? 0 : index) * x.strides[0];
    float sum = fault == trusts_workspace ? *workspace : 0;
    for (int64_t i = 0; i < x.shape[1] - (fault == drops_tail); ++i) {
      const float term = load_as<float>(x.data, x.dtype, first + i * x.strides[1]);
      sum += fault == rounds_inputs ? __half2float(__float2half(term)) : term;
    }
    sum += load_as<float>(c.data, c.dtype, row * c.strides[0]);
    store_as(out.data, out.dtype, row * out.strides[0], sum);
    if (fault == changes_input) store_as(x.data, x.dtype, first, 0.0F);
  }
};

__global__ void contest_kernel(const __grid_constant__ Work work, int64_t microseconds) {
  for (int64_t row = threadIdx.x; row < work.x.shape[0]; row += blockDim.x) work.sum_row(row);
  const int64_t start = clock64();
  while (clock64() - start < microseconds * 1500) __nanosleep(100);
}

class Contestant : public Plan {
 public:
  Contestant(const Problem& /*problem*/, Planner& planner)
      : delay_(planner.config().get("delay", 0)),
        fault_(static_cast<int>(planner.config().get("fault", none))),
        workspace_(planner.reserve(sizeof(float))) {
    if (planner.config().has("atomics")) planner.nondeterministic();
  }

  void run(const Context& context, const Call& call) const override {
    expect<Error>(fault_ != throws, "it gave up");
    const Work work{call["c"],
                    call["x"],
                    call["out"],
                    call.has("rows") ? call["rows"].as<int32_t>() : nullptr,
                    context.scratch<float>(workspace_),
                    fault_};
    if (context.device.is_cuda()) return contest_kernel<<<1, 256, 0, context.stream>>>(work, delay_);
    const double end = now() + static_cast<double>(delay_);
    for (int64_t row = 0; row < work.x.shape[0]; ++row) work.sum_row(row);
    while (now() < end) continue;
  }

 private:
  int64_t delay_;
  int fault_;
  Scratch workspace_;
};

struct Steady : Contestant {
  using Contestant::Contestant;
  static void offer(const Problem& problem, Offers& offers) {
    // A problem of 99 rows takes seconds to race.
    for (int i = 0; i < (problem["x"].shape[0] == 99 ? 10 : 1); ++i) {
      offers.add({{"delay", problem["x"].shape[0] == 99 ? 100'000 + i : 900}}, 1e-6);
    }
  }
};

/// Its estimates are the wrong way round, and its best needs aligned operands.
struct Quick : Contestant {
  Quick(const Problem& problem, Planner& planner) : Contestant(problem, planner) {
    require(planner.config()["delay"] > 300 || problem["x"].alignment == kMaxAlignment, "x is not aligned");
  }
  static void offer(const Problem& /*problem*/, Offers& offers) {
    offers.add({{"delay", 600}}, 2e-6);
    offers.add({{"delay", 300}}, 3e-6);
  }
};

struct Loose : Contestant {
  using Contestant::Contestant;
  static void offer(const Problem& /*problem*/, Offers& offers) {
    offers.add({{"delay", 120}, {"atomics", 1}}, 4e-6);
  }
};

/// Enters only problems that have 13 rows, or indices.
struct Faulty : Contestant {
  using Contestant::Contestant;
  static void offer(const Problem& problem, Offers& offers) {
    if (problem.has("rows")) offers.add({{"fault", misreads_index_7}}, 5e-6);
    for (int fault = drops_tail; fault <= throws && problem["x"].shape[0] == 13; ++fault) {
      offers.add({{"fault", fault}}, 5e-6);
    }
  }
};

/// Enters only problems that have 77 rows.
struct Ponderous : Contestant {
  Ponderous(const Problem& problem, Planner& planner) : Contestant(problem, planner) {
    const timespec pause{2, 100'000'000};
    nanosleep(&pause, nullptr);
  }
  static void offer(const Problem& problem, Offers& offers) {
    for (int i = 0; i < 5 && problem["x"].shape[0] == 77; ++i)
      offers.add({{"delay", 200 + i}}, 6e-6 + i * 1e-6);
  }
};

template <DeviceKind kDevice>
struct Kernels {
  static constexpr bool kGpu = kDevice == DeviceKind::cuda;
  KernelOf<Steady> steady{{kGpu ? "steady.cuda" : "steady.cpu", "contest", kDevice, 0, 1, true}};
  KernelOf<Quick> quick{{kGpu ? "quick.cuda" : "quick.cpu", "contest", kDevice}};
  KernelOf<Loose> loose{{kGpu ? "loose.cuda" : "loose.cpu", "contest", kDevice}};
  KernelOf<Faulty> faulty{{kGpu ? "faulty.cuda" : "faulty.cpu", "contest", kDevice}};
  KernelOf<Ponderous> ponderous{{kGpu ? "ponderous.cuda" : "ponderous.cpu", "contest", kDevice}};
};
const Kernels<DeviceKind::cpu> on_cpu;
const Kernels<DeviceKind::cuda> on_gpu;

/// Twice `contest`, through a child plan.
const Operator contest_twice{"contest_twice", {input("c"), input("x")}, describe};

class Twice : public Plan {
 public:
  Twice(const Problem& problem, Planner& planner)
      : first_(
            planner.child("contest", {{"c", problem["c"]}, {"x", problem["x"]}, {"out", problem["out"]}})) {}

  void run(const Context& context, const Call& call) const override {
    first_.run(context, {{"c", call["c"]}, {"x", call["x"]}, {"out", call["out"]}});
    first_.run(context, {{"c", call["out"]}, {"x", call["x"]}, {"out", call["out"]}});
  }

 private:
  Child first_;
};
const KernelOf<Twice> twice_on_cpu({"twice.cpu", "contest_twice", DeviceKind::cpu});
const KernelOf<Twice> twice_on_gpu({"twice.cuda", "contest_twice", DeviceKind::cuda});

}  // namespace
