// The Hopper GEMM for a layer in training, whose epilogue also saves the pre-activations.
#include "opsmith/cuda/hopper_plan.h"
#include "opsmith/cuda/tensor_map.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {
    hopper_kernel<HalfMath, 64, 256, SavePreactivations>(),
    hopper_kernel<HalfMath, 128, 128, SavePreactivations>(),
    hopper_kernel<HalfMath, 64, 128, SavePreactivations>(),
};
const HopperKernels kKernels{kShapes, std::extent_v<decltype(kShapes)>, true};

class TrainingGemm : public HopperPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require(problem.saves(), "it is for calls that save their sums");
    const Gemm gemm(problem);
    require(gemm.n % 8 == 0, "rows of ", gemm.n, " elements aren't whole 16-byte vectors");
    for (const char* name : {"out", "sums", "up_sums"}) {
      require(!problem.has(name) || (problem[name].contiguous() && problem[name].alignment == 16), name,
              " isn't contiguous and aligned to 16 bytes");
    }
    HopperPlan::offer(problem, offers, kKernels);
  }

  TrainingGemm(const Problem& problem, Planner& planner) : HopperPlan(problem, planner, kKernels) {
    const Gemm gemm(problem);
    shape_ = {gemm.m, gemm.n, gemm.n, {1, 1}, 16, kSwizzleBytes};
  }

  void run(const Context& context, const Call& call) const override {
    const auto map = [&](const char* name) {
      return call.has(name)
                 ? make_tensor_map({call[name].data, call[name].dtype, shape_.leading, 1, {}}, shape_)
                 : TensorMap{};
    };
    const SavePreactivations kept{map("sums"), map("up_sums")};
    run_with(context, call, &kept);
  }

 private:
  TensorMapShape shape_{};
};

const KernelOf<TrainingGemm> kernel({.name = "cute.hopper_training",
                                     .operators = "linear gated_linear",
                                     .saves = true});

}  // namespace
}  // namespace opsmith::device
