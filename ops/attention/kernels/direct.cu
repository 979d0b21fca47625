// The general GPU kernels: a group of lanes for each row. They take every call, and need no format.
#include "../direct.h"
#include "opsmith/device/each.cuh"
#include "opsmith/h100.h"

namespace opsmith::attention {
namespace {

class Softmax : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const auto& pattern = problem.prepared<sparse::Pattern>("A");
    const bool is_short = pattern.nnz() < 24 * pattern.rows() && pattern.longest_row() < 512;
    for (const int lanes : {is_short ? 8 : 32, is_short ? 32 : 8}) offers.add({{"lanes", lanes}});
  }

  Softmax(const Problem& /*problem*/, Planner& planner) : whole_warp_(planner.config()["lanes"] == 32) {}

  void run(const Context& context, const Call& call) const override {
    visit_real(call["out"].dtype, [&]<class T>(std::type_identity<T>) {
      if (whole_warp_) return device::for_each_row<T, 32>(context, sparse::DirectSoftmax(call));
      device::for_each_row<T, 8>(context, sparse::DirectSoftmax(call));
    });
  }

 private:
  bool whole_warp_;
};

constexpr int kWarps = 4;

/// Without the second bound, ptxas spills registers to fit more blocks on an SM.
template <class T, class Job>
__global__ __launch_bounds__(32 * kWarps, 1) void direct_rows(const __grid_constant__ Job job) {
  device::pdl_wait();
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; row < job.rows;
       row += gridDim.x * kWarps)
    job.template compute<T>(row, device::Lanes<32>{static_cast<int>(threadIdx.x % 32)});
}

template <class Job>
void run_rows(const Context& context, const Call& call) {
  const Job job(context, call);
  const device::Grid grid{std::clamp<int64_t>(ceil_div(job.rows, kWarps), 1, 1 << 20), 32 * kWarps};
  visit_real(job.dtype, [&]<class T>(std::type_identity<T>) {
    device::launch(context, grid, direct_rows<T, Job>, job);
  });
}

double seconds_of(const Problem& problem) {
  constexpr double kFlopsPerSecond = 1e12;  // It gathers an element from L2 for each term.
  constexpr double kSecondsPerKey = 0.4e-6;
  const Attention call(problem);
  const double longest = call.pattern ? static_cast<double>(call.pattern->longest_row()) : call.keys;
  return 1.25 * h100::kLaunchSeconds + std::max(problem.flops() / kFlopsPerSecond, longest * kSecondsPerKey);
}

struct Forward : Plan {
  static void offer(const Problem& problem, Offers& offers) { offers.add({}, seconds_of(problem)); }
  void run(const Context& context, const Call& call) const override {
    run_rows<DirectAttention>(context, call);
  }
};

struct Backward : DirectBackward {
  static void offer(const Problem& problem, Offers& offers) { offers.add({}, 2 * seconds_of(problem)); }
  void run(const Context& context, const Call& call) const override {
    run_rows<DirectGradients<false>>(context, call);
    run_rows<DirectGradients<true>>(context, call);
  }
};

const KernelOf<Softmax> softmax({.name = "cuda.direct", .operators = "sparse_softmax", .baseline = true});
const KernelOf<Forward> forward(
    {.name = "cuda.direct", .operators = kForward, .rank = 100, .baseline = true, .saves = true});
const KernelOf<Backward> backward(
    {.name = "cuda.direct", .operators = kBackward, .rank = 100, .baseline = true});

}  // namespace
}  // namespace opsmith::attention
