// Grouped products of float16 and bfloat16 on Hopper.
#include "../hopper/shell.cuh"

namespace opsmith::grouped {
namespace {

const CompiledShape kShapes[] = {shape_of<HopperGrouped<device::HalfMath, 1, 256>>(),
                                 shape_of<HopperGrouped<device::HalfMath, 1, 128>>()};

const KernelOf<HopperPlanOf<kShapes, require_halves, false>> kernel(
    {.name = "cute.hopper", .operators = "grouped_matmul _grouped_sums"});

}  // namespace
}  // namespace opsmith::grouped
