// A stock CUTLASS kernel for a plain product, for `opsmith tune --extended`. The macros come from
// ../variants.py.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <algorithm>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "opsmith/gemm.h"

namespace stock {

using namespace cutlass;
using cute::Int, cute::Shape, std::conditional_t;

constexpr opsmith::DType kDType = opsmith::DType::DTYPE;
constexpr int kAlignment = 8;  // elements: TMA moves 16 bytes
using Element = conditional_t<kDType == opsmith::DType::bfloat16, bfloat16_t, half_t>;
using Tile = Shape<Int<TILE_ROWS>, Int<TILE_COLUMNS>, Int<64>>;
using Cluster = Shape<Int<CLUSTER_ROWS>, Int<CLUSTER_COLUMNS>, Int<1>>;
template <bool kByRows>
using Order = conditional_t<kByRows, layout::RowMajor, layout::ColumnMajor>;

// clang-format off
using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float,
    void, layout::RowMajor, kAlignment,
    Element, layout::RowMajor, kAlignment,
    conditional_t<PINGPONG, epilogue::TmaWarpSpecialized, epilogue::TmaWarpSpecializedCooperative>>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp,
    Element, Order<A_BY_ROWS>, kAlignment,
    Element, Order<B_BY_ROWS>, kAlignment,
    float, Tile, Cluster, gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    conditional_t<PINGPONG, gemm::KernelTmaWarpSpecializedPingpong,
                  gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
// clang-format on
using Gemm = gemm::device::GemmUniversalAdapter<
    gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>>;

}  // namespace stock

namespace opsmith {
namespace {

/// The matrix with its contiguous dimension last.
Matrix as_stored(const Matrix& x, bool by_rows) { return by_rows ? x : x.transposed(); }

void require_readable(const Gemm& gemm, const Matrix& x, bool by_rows) {
  const Matrix stored = as_stored(x, by_rows);
  require(x.dtype == stock::kDType, x.argument, " has dtype ", x.dtype, ", not ", stock::kDType);
  require(stored.row_major(), x.argument, " isn't ", by_rows ? "row" : "column", "-major");
  require(stored.row_alignment() >= 16 && stored.columns % stock::kAlignment == 0, x.argument,
          " isn't aligned to 16 bytes");
  require(gemm.batches() == 1 || x.batch_stride() > 0, x.argument, " has batch stride ", x.batch_stride());
}

/// One of a CUTLASS stride's first two modes is the constant 1.
template <class Stride>
void set_stride(Stride& stride, const Matrix& stored) {
  constexpr int kLeading = cute::is_static_v<decltype(cute::get<0>(stride))> ? 1 : 0;
  cute::get<kLeading>(stride) = stored.leading();
  cute::get<2>(stride) = stored.batch_stride();
}

class StockGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name);
    require(!gemm.addend && !gemm.residual && gemm.activation == Activation::none, "it has no epilogue");
    require(gemm.batch.size() <= 1, "the batch dimensions ", gemm.batch, " don't merge into one");
    require(gemm.k > 0, "K is 0");
    require(std::max({gemm.m, gemm.n, gemm.k, gemm.batches()}) < 1 << 30, "a size is 2^30 or more");
    require_readable(gemm, gemm.a, A_BY_ROWS);
    require_readable(gemm, gemm.b, B_BY_ROWS);
    require_readable(gemm, gemm.out, true);
    for (const int swizzle : {1, 2, 4, 8}) offers.add({{"swizzle", swizzle}});
  }

  StockGemm(const Problem& problem, Planner& planner) : gemm_(problem) {
    shaped_.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    shaped_.problem_shape = {int(gemm_.m), int(gemm_.n), int(gemm_.k), int(gemm_.batches())};
    set_stride(shaped_.mainloop.dA, as_stored(gemm_.a, A_BY_ROWS));
    set_stride(shaped_.mainloop.dB, as_stored(gemm_.b, B_BY_ROWS));
    set_stride(shaped_.epilogue.dD, gemm_.out);
    shaped_.hw_info = {problem.device().index, problem.gpu().multiprocessors};
    shaped_.scheduler.max_swizzle_size = static_cast<int>(planner.config()["swizzle"]);
    const cutlass::Status status = stock::Gemm::can_implement(shaped_);
    require(status == cutlass::Status::kSuccess, "CUTLASS declines it: ", cutlassGetStatusString(status));
    workspace_ = planner.reserve(static_cast<int64_t>(stock::Gemm::get_workspace_size(shaped_)));
    gemm_.explain(planner);
    planner.uses_tensor_cores();
  }

  void run(const Context& context, const Call& call) const override {
    stock::Gemm::Arguments arguments = shaped_;
    arguments.mainloop.ptr_A = call[gemm_.a.argument].as<stock::Element>();
    arguments.mainloop.ptr_B = call[gemm_.b.argument].as<stock::Element>();
    arguments.epilogue.ptr_D = call["out"].as<stock::Element>();
    const cutlass::Status status = stock::Gemm()(arguments, context.scratch(workspace_), context.stream);
    expect<Error>(status == cutlass::Status::kSuccess, "CUTLASS failed: ", cutlassGetStatusString(status));
  }

 private:
  Gemm gemm_;
  stock::Gemm::Arguments shaped_{};  // all but the pointers
  Scratch workspace_;
};

const KernelOf<StockGemm> kernel({.name = KERNEL_NAME, .operators = "matmul linear"});

}  // namespace
}  // namespace opsmith
