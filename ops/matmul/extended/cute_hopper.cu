// One more shape of the Hopper GEMM, for `opsmith tune --extended`. The macros come from ../variants.py.
#if COLUMNS % 32 != 0 || COLUMNS == 160 || COLUMNS == 224
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // slow to parse, so only for the widths that need it
#endif
#include "opsmith/cuda/hopper_plan.h"

namespace opsmith::device {
namespace {

const HopperKernel kShapes[] = {hopper_kernel<MATH, ROWS, COLUMNS>()};

bool multiplies(DType dtype) {
  if (std::is_same_v<MATH, HalfMath>) return is_half(dtype);
  if (std::is_same_v<MATH, ByteMath>) return dtype == DType::int8 || is_fp8(dtype);
  return dtype == DType::float32;
}

void require_suited(const Problem& /*problem*/, const Gemm& gemm) {
  require(multiplies(gemm.a.dtype), "it isn't compiled for ", gemm.a.dtype);
  if (gemm.a.dtype == DType::float32) {
    // Splitting has conditions of its own, which belong to cute.hopper_fp32.
    require(gemm.precision != Precision::highest, "it multiplies float32 only as TF32");
  }
}

const KernelOf<HopperPlanOf<kShapes, require_suited>> kernel(
    {.name = KERNEL_NAME, .operators = MATH::kScaled ? "matmul addmm linear scaled_matmul" : kPlainGemms});

}  // namespace
}  // namespace opsmith::device
