// Dense and grouped products of fp8 on Hopper, with scales by tensor, row, column or block.
#include "../hopper/scaled.cuh"

namespace opsmith::grouped {
namespace {

const CompiledShape kShapes[] = {
    shape_of<HopperScaled<2, 128>>(), shape_of<HopperScaled<1, 256>>(), shape_of<HopperScaled<1, 128>>(),
    shape_of<HopperScaled<1, 64>>(),  shape_of<HopperScaled<1, 32>>(),  shape_of<HopperScaled<1, 16>>(),
};

const KernelOf<HopperPlanOf<kShapes, require_fp8>> kernel({.name = "cute.hopper_scaled",
                                                           .operators = "grouped_matmul scaled_matmul"});

}  // namespace
}  // namespace opsmith::grouped
