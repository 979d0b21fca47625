// The kernel for unstructured sparsity, in which a FinePass handles every entry.
#include "../fine.h"

#include "../requirements.h"
#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {
namespace {

class Fine : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require_one_matrix(gemm);
    const std::vector<int> counts = FinePass::lane_counts(problem, gemm);
    require(!counts.empty(), "shared memory doesn't hold rows of ", gemm.k, " elements");
    for (const int lanes : counts)
      offers.add({{"lanes", lanes}}, FinePass::seconds(problem, gemm, problem["W_values"].numel(), lanes));
  }

  Fine(const Problem& problem, Planner& planner)
      : gemm_(problem), pass_(problem, planner, gemm_, static_cast<int>(planner.config()["lanes"])) {}

  void prepare(const Context& context, const Call& call) const override { pass_.prepare(context, call); }
  void run(const Context& context, const Call& call) const override {
    pass_.run(context, call, gemm_.bind(call));
  }

 private:
  Gemm gemm_;
  FinePass pass_;
};

const KernelOf<Fine> on_gpu({.name = "cuda.fine", .operators = "sparse_linear", .rank = 3});
const KernelOf<Fine> on_cpu(
    {.name = "cpu.fine", .operators = "sparse_linear", .device = DeviceKind::cpu, .rank = 3});

}  // namespace
}  // namespace opsmith::sparse
