// The cost of a tiling, from counts of the instructions in the kernel's loops.
#include <algorithm>
#include <cmath>

#include "../../common/cost_models.h"
#include "tiling.h"

namespace opsmith::strided {
namespace {

/// What one warp does in one step along K.
struct Step {
  int terms;
  double instructions, loads, tensor_clocks;
};

Step step_of(const Gemm& gemm, WorkerShape worker) {
  const bool is_float = gemm.a.dtype == DType::float32;
  const double sides = worker.rows + worker.columns;
  const double sums = worker.rows * worker.columns;
  if (!worker.is_warp) return {1, 2 + sides * (is_float ? 2 : 3) + sums, sides, 0};
  if (!is_float) return {16, 8 + sides / 2 * 2.5 + sums / 128, sides / 2, 1.5 * sums / 128};
  return {8, 6 + sides / 4 * 7 + sums / 128 * 7, sides / 4, 4.5 * sums / 128};
}

double chunks_of(const Parameters& p, const TileLayout& layout) {
  return 1.0 * layout.chunks * layout.runs * (layout.run == TileLayout::Run::tile ? 1 : p.matrices);
}

/// The instructions of one warp, if each chunk takes so many.
double copying(const TileLayout& layout, int each) {
  return static_cast<double>(20 + ceil_div(layout.runs, layout.runs_at_once.value()) *
                                      (12 + each * ceil_div(layout.chunks, layout.lanes.value())));
}

}  // namespace

Cost cost_of(const Problem& problem, const Gemm& gemm, const Tiling& t, const Schedule& schedule) {
  const Parameters& p = schedule.fixed;
  const Step step = step_of(gemm, t.worker);
  const int threads = t.threads();
  const double warps = threads / 32.0;
  const int workers = t.down * t.across * t.parts * p.matrices;
  const auto working = static_cast<double>(t.worker.is_warp ? workers : ceil_div(workers, 32));
  const auto turns = static_cast<double>(schedule.turns);
  const auto rounds = [&](double items) { return std::ceil(items / threads); };

  // These count the instructions of one warp.
  const double steps =
      turns * static_cast<double>(ceil_div(std::min<int64_t>(p.depth, gemm.k), step.terms * t.parts));
  const double chunks = turns * (chunks_of(p, p.a) + chunks_of(p, p.b));
  const double loading = turns * (30 + copying(p.a, 18) + copying(p.b, 18));
  const double sums = t.worker.rows * t.worker.columns / (t.worker.is_warp ? 32.0 : 1.0);
  const double multiplying = steps * step.instructions + 4 * sums;
  const double results = 1.0 * p.matrices * p.tile_m * p.tile_n;
  const double finishing = gemm.bare() || p.finish == Finish::partials ? 70 : 140;
  const double storing = p.finish == Finish::chunks    ? copying(p.out, 35)
                         : p.finish == Finish::cluster ? rounds(results) * (30 + 3 * t.parts) +
                                                             rounds(results / t.splits) * (finishing + 30)
                                                       : rounds(results) * (finishing + 3 * t.parts);
  constexpr double kSetUp = 300;
  constexpr double kClocksBetweenInstructions = 4;
  constexpr double kTripClocks = 1000;
  const double alone = kClocksBetweenInstructions * (loading + multiplying + storing);
  const double trips = 1 + (turns - 1) / (kStages - 1);

  const int processors = problem.gpu().multiprocessors;
  const auto on_sm = static_cast<double>(ceil_div(schedule.blocks, processors));
  const double waves = std::ceil(on_sm / schedule.resident);
  const bool is_float = gemm.a.dtype == DType::float32;
  static const CostModels kModels("strided",
                                  {{"fma", "mma"}, {"few", "many"}, {"half", "float"}, {"whole", "split"}});
  const bool clustered = p.finish == Finish::cluster;
  Cost cost{.model = kModels({t.worker.is_warp, on_sm > 2, is_float, p.splits.value() > 1}),
            .trips = clustered ? 1.0 : 0.0,
            .serial_clocks = alone / turns / 2,
            .bytes = problem.bytes(),
            .cached_bytes = on_sm * (16 * chunks + results * size_of(gemm.a.dtype)),
            .math_clocks = on_sm * working * steps * step.tensor_clocks,
            .issue_clocks = on_sm * (warps * (kSetUp + loading + storing) + working * multiplying) / 4,
            .shared_clocks =
                on_sm * (1.3 * working * (steps * step.loads + sums) + chunks / 4 + results * t.parts / 32),
            .latency_clocks = waves * (alone + kTripClocks * (trips + clustered))};
  if (p.finish != Finish::partials) return cost;
  cost.trips = static_cast<double>(p.splits.value()) / 32;
  return cost.add_pass(8.0 * p.splits.value() * static_cast<double>(gemm.m * gemm.n * gemm.batches()));
}

}  // namespace opsmith::strided
