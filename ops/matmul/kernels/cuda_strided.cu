// Small products, thin ones and batches, of any size and alignment. See ../strided/parameters.h.
#include <algorithm>
#include <vector>

#include "../strided/block.cuh"
#include "../strided/tiling.h"
#include "opsmith/cuda/launch.h"

namespace opsmith::strided {
namespace {

struct Variant {
  WorkerShape shape;
  void (*kernel)(Parameters, LastChunks);
};

template <class T, int kM, int kN>
Variant warp() {
  return {{true, 16 * kM, 8 * kN}, strided_gemm<WarpWorker<T, kM, kN, std::is_same_v<T, float>>>};
}

template <class T, int kM, int kN>
Variant thread() {
  return {{false, kM, kN}, strided_gemm<ThreadWorker<T, kM, kN>>};
}

template <class T>
std::vector<Variant> variants() {
  std::vector all{warp<T, 1, 1>(),   warp<T, 2, 2>(),   warp<T, 2, 4>(),
                  thread<T, 1, 1>(), thread<T, 4, 1>(), thread<T, 4, 4>()};
  if constexpr (sizeof(T) == 2) all.push_back(warp<T, 4, 4>());
  return all;
}

std::vector<Variant> variants_for(DType dtype) {
  if (!is_half(dtype)) return variants<float>();
  return visit_half(dtype, []<class T>(T) { return variants<T>(); });
}

const void* last_chunk(const GemmCall& call, const MatrixView& x, int64_t rows, int64_t columns) {
  const int64_t elements = x.offset(call.batch(call.batches - 1), rows - 1, columns - 1) + 1;
  const char* end = static_cast<const char*>(x.data) + elements * size_of(x.dtype);
  const auto spare = reinterpret_cast<uintptr_t>(end) % 16;
  return spare > 0 ? end - spare : nullptr;
}

class StridedGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    std::vector<WorkerShape> shapes;
    for (const Variant& each : variants_for(Gemm(problem).a.dtype)) shapes.push_back(each.shape);
    offer_tilings(problem, shapes, offers);
  }

  StridedGemm(const Problem& problem, Planner& planner) : gemm_(product_of(problem)) {
    const Tiling tiling = Tiling::from(planner.config());
    const std::vector<Variant> all = variants_for(gemm_.a.dtype);
    const auto found = std::ranges::find(all, tiling.worker, &Variant::shape);
    require(found != all.end(), "no worker of ", tiling.worker.rows, "×", tiling.worker.columns,
            " is compiled");
    kernel_ = found->kernel;

    const int limit = problem.gpu().shared_memory_per_block;
    Schedule schedule(gemm_, tiling, problem.gpu(), true);
    if (schedule.shared_bytes > limit) schedule = Schedule(gemm_, tiling, problem.gpu(), false);
    require(schedule.shared_bytes <= limit, "a block needs ", schedule.shared_bytes,
            " bytes of shared memory");
    require(schedule.blocks <= INT32_MAX, "it would need ", schedule.blocks, " blocks");
    fixed_ = schedule.fixed;
    const auto splits = static_cast<int>(fixed_.splits.value());
    grid_ = {schedule.blocks, tiling.threads(), static_cast<int>(schedule.shared_bytes),
             fixed_.finish == Finish::cluster ? splits : 1};
    if (fixed_.finish == Finish::partials) second_pass_ = SplitKPass(gemm_, splits);

    gemm_.explain(planner);
    second_pass_.reserve(planner);
    if (grid_.cluster > 1) planner.note("splits K across clusters of ", splits, " blocks");
    if (tiling.worker.is_warp) planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    const GemmCall given = gemm_.bind(call);
    Parameters p = fixed_;
    p.call = second_pass_ ? second_pass_.without_epilogue(context, given) : given;
    device::launch(context, grid_, kernel_, p,
                   LastChunks{last_chunk(given, given.a, given.m, given.k),
                              last_chunk(given, given.b, given.k, given.n)});
    if (second_pass_) second_pass_.run(context, gemm_, given);
  }

 private:
  Gemm gemm_;
  void (*kernel_)(Parameters, LastChunks);
  Parameters fixed_{};
  device::Grid grid_{};
  SplitKPass second_pass_;
};

const KernelOf<StridedGemm> kernel({.name = "cuda.strided", .operators = kPlainGemms, .rank = 1});

}  // namespace
}  // namespace opsmith::strided
