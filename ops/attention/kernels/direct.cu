// The general GPU kernels: a group of lanes for each row. They take every call, and need no format.
#include "../direct.h"
#include "opsmith/device/each.cuh"
#include "opsmith/h100.h"

namespace opsmith::sparse {
namespace {

class Softmax : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const auto& pattern = problem.prepared<Pattern>("A");
    const bool is_short = pattern.nnz() < 24 * pattern.rows() && pattern.longest_row() < 512;
    for (const int lanes : {is_short ? 8 : 32, is_short ? 32 : 8}) offers.add({{"lanes", lanes}});
  }

  Softmax(const Problem& /*problem*/, Planner& planner) : whole_warp_(planner.config()["lanes"] == 32) {}

  void run(const Context& context, const Call& call) const override {
    visit_real(call["out"].dtype, [&]<class T>(std::type_identity<T>) {
      if (whole_warp_) return device::for_each_row<T, 32>(context, DirectSoftmax(call));
      device::for_each_row<T, 8>(context, DirectSoftmax(call));
    });
  }

 private:
  bool whole_warp_;
};

class AttentionByRows : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    constexpr double kFlopsPerSecond = 2e12;  // it gathers an element from L2 for each term
    offers.add({}, 1.25 * h100::kLaunchSeconds + problem.flops() / kFlopsPerSecond);
  }

  void run(const Context& context, const Call& call) const override {
    visit_real(call["out"].dtype, [&]<class T>(std::type_identity<T>) {
      device::for_each_row<T, 32>(context, DirectAttention(call));
    });
  }
};

const KernelOf<Softmax> softmax({.name = "cuda.direct", .operators = "sparse_softmax", .baseline = true});
const KernelOf<AttentionByRows> attention(
    {.name = "cuda.direct", .operators = "sparse_attention", .rank = 100, .baseline = true});

}  // namespace
}  // namespace opsmith::sparse
