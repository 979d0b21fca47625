// my_op(x, weight) = x @ weight.T in bfloat16, from CUTLASS's collective builders, for Hopper.
// Each tile shape takes about a minute to compile.
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <opsmith/kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using Element = cutlass::bfloat16_t;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
using cutlass::arch::OpClassTensorOp, cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;
constexpr int kAlignment = 8;  // elements: TMA moves 16 bytes

// clang-format off
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
    float, float,                   // the sums, and the epilogue's arithmetic
    void, RowMajor, kAlignment,     // no addend
    Element, RowMajor, kAlignment,  // out
    cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp,
    Element, RowMajor, kAlignment,     // x
    Element, ColumnMajor, kAlignment,  // weight.T
    float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
// clang-format on
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>>;

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"];
  expect(x.rank() == 2 && weight.rank() == 2 && x.shape[1] == weight.shape[1], "x has shape ", x.shape,
         " and weight has shape ", weight.shape, ", but they must be [M, K] and [N, K]");
  expect<WrongType>(weight.dtype == x.dtype, "weight has dtype ", weight.dtype, ", but x has ", x.dtype);
  const Layout out(x.dtype, x.device, {x.shape[0], weight.shape[0]});
  return {.outputs = {out}, .flops = 2.0 * out.numel() * x.shape[1]};
}
const Operator op("my_op", {input("x"), input("weight")}, describe);

struct Product : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem.gpu().hopper, "it needs a Hopper GPU, not ", problem.gpu().name);
    require(problem["x"].dtype == DType::bfloat16, "it takes bfloat16, not ", problem["x"].dtype);
    for (const char* name : {"x", "weight", "out"}) {
      const Layout& matrix = problem[name];
      const int64_t rows = matrix.shape[0], columns = matrix.shape[1];
      require(matrix.contiguous() && matrix.alignment >= 16, name,
              " isn't contiguous and aligned to 16 bytes");
      require(columns > 0 && columns % kAlignment == 0, name, " has ", columns, " columns, not 8, 16, 24...");
      require(rows < 1 << 30 && columns < 1 << 30, name, " is too large: ", matrix.shape);
    }
    offers.add();
  }

  Product(const Problem& problem, Planner& planner) {
    const int m = problem["out"].shape[0], n = problem["out"].shape[1], k = problem["x"].shape[1];
    shaped.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    shaped.problem_shape = {m, n, k};
    cute::get<0>(shaped.mainloop.dA) = cute::get<0>(shaped.mainloop.dB) = k;
    cute::get<0>(shaped.epilogue.dD) = n;
    shaped.hw_info = {problem.device().index, problem.gpu().multiprocessors};
    const cutlass::Status status = Gemm::can_implement(shaped);
    require(status == cutlass::Status::kSuccess, "CUTLASS declines it: ", cutlassGetStatusString(status));
    workspace = planner.reserve(Gemm::get_workspace_size(shaped));
    planner.uses_tensor_cores();
  }

  void run(const Context& context, const Call& call) const override {
    Gemm::Arguments arguments = shaped;
    arguments.mainloop.ptr_A = call["x"].as<Element>();
    arguments.mainloop.ptr_B = call["weight"].as<Element>();
    arguments.epilogue.ptr_D = call["out"].as<Element>();
    const cutlass::Status status = Gemm()(arguments, context.scratch(workspace), context.stream);
    expect<Error>(status == cutlass::Status::kSuccess, "CUTLASS failed: ", cutlassGetStatusString(status));
  }

  Gemm::Arguments shaped{};  // all but the pointers
  Scratch workspace;
};
const KernelOf<Product> kernel({.name = "cutlass", .operators = "my_op"});
