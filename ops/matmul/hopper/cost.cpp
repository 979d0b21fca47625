// The constants are a least-squares fit to some 2,400 timings on an H100: every promising tiling of 55
// products.
#include "tiling.h"

#include "../estimate.h"

namespace opsmith::hopper {
namespace {

using device::ClusterShape;

/// The clocks that one block spends on a stage.
double clocks_per_stage(const Product& product, const Tiling& t, const Schedule& schedule) {
  const double products = product.math == device::Math::split ? 1.5 : 1;
  // Promotion overlaps only with the other warpgroup's WGMMAs.
  const double stalled = product.promotes() ? (t.pingpong ? 1.8 : 1.2) : 1;
  const double between_slices = t.tile_n > 2 * t.tile_m ? 110 : 40;
  const double multiplying = products * stalled * t.tile_m / 64 * (2 * t.tile_n + between_slices);

  const auto a_rows = static_cast<double>(std::min<int64_t>(t.tile_m, product.gemm.m));
  const auto b_rows =
      static_cast<double>(std::min<int64_t>(t.tile_n, product.gemm.n * (product.gemm.up ? 2 : 1)));
  const double own_rows = a_rows / t.cluster_n() + b_rows / t.cluster_m();
  const double through_l2 = own_rows * device::kSwizzleBytes * schedule.blocks / 6800;
  // TMA is slower to fill a row beyond the edge with zeros than to load one.
  const double padding = 6.6 * (t.tile_m - a_rows + t.tile_n - b_rows);
  return estimate::overlapped({multiplying, through_l2, padding, 1600.0 / t.stages, 245});
}

/// The clocks that one warpgroup spends on the epilogue of its part of a tile.
double epilogue_clocks(const Product& product, const Tiling& t, bool finishes, bool stages_source) {
  const Gemm& gemm = product.gemm;
  const double values = t.tile_m * t.tile_n / (t.pingpong ? 128.0 : 256.0);
  if (finishes) return 490 + values * 41;
  double per_value = size_of(gemm.out.dtype) == 4 ? 41 : 7;
  if (!has_aligned_rows(gemm.out)) {
    const double used = std::min(1.0, static_cast<double>(gemm.n) / t.tile_n);
    per_value = gemm.out.column_stride == 1 ? 54 : 140 * used;
  }
  if (gemm.activation != Activation::none) per_value += gemm.up ? 7 : 14;
  if (gemm.addend || gemm.scale_a) per_value += 3.5;
  if (gemm.residual) per_value += stages_source ? 3.5 : 40;
  return (gemm.bare() ? 490 : 790) + values * per_value;
}

double starting_clocks(const Gpu& gpu, const Tiling& t, const Schedule& schedule) {
  const int shared_bytes = schedule.shared_bytes(t.stages, schedule.wanted_buffers());
  const bool starts_early =
      schedule.waves == 1 && t.tile_n <= 64 && shared_bytes <= half_of_shared_memory(gpu);
  const double cluster_launch = t.cluster_shape == ClusterShape::m1n1   ? 0
                                : t.cluster_shape == ClusterShape::m1n2 ? 350
                                                                        : 525;
  return (starts_early ? 0 : 350) + cluster_launch;
}

}  // namespace

Cost cost_of(const Problem& problem, const Product& product, const Tiling& t) {
  const Schedule schedule(product, t, problem.gpu());
  const auto waves = static_cast<double>(schedule.waves);
  const double loop =
      (schedule.k_tiles >> int{schedule.allows_halves}) * clocks_per_stage(product, t, schedule);
  const bool stages_source =
      schedule.buffers_within(problem.gpu().shared_memory_per_block, t.stages) == schedule.subtiles;
  const double epilogue = epilogue_clocks(product, t, schedule.second_pass, stages_source);
  const double clocks =
      t.pingpong ? waves * std::max(loop + 15, (loop + epilogue) / 2) + epilogue : waves * (loop + epilogue);
  const Gemm& gemm = product.gemm;
  static const CostModels kModels(
      "hopper", {{"half", "split", "fp8", "other"}, {"aligned", "packed", "ragged"}, {"wide", "swapped"}});
  const int math = is_half(gemm.a.dtype)                 ? 0
                   : product.math == device::Math::split ? 1
                   : product.promotes()                  ? 2
                                                         : 3;
  const int layout =
      !has_aligned_rows(gemm.out) && !t.swap ? 2 : product.a.traffic() + product.b.traffic() > 0;
  Cost cost{.model = kModels({math, layout, t.swap}),
            .serial_clocks = starting_clocks(problem.gpu(), t, schedule),
            .bytes = problem.bytes(),
            .cached_bytes = problem.bytes() / std::max(schedule.blocks, 1),
            .math_clocks = clocks};
  for (const Packing* operand : {&product.a, &product.b, &product.up}) cost.add_pass(operand->traffic());
  if (!schedule.second_pass) return cost;
  cost.trips = 3;
  return cost.add_pass(SplitKPass(gemm, t.splits).traffic() / 2);
}

}  // namespace opsmith::hopper
