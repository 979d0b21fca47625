#include "tiled.h"

#include <algorithm>

namespace opsmith::sparse {

/// The head dimension that the kernels are compiled for.
static int head_dim_of(const Problem& problem) {
  return std::max(problem["q"].shape[3], problem["v"].shape[3]) <= 64 ? 64 : kMaxHeadDim;
}

void require_tiled(const Problem& problem) {
  const Layout& q = problem["q"];
  require(is_half(q.dtype), "tensor cores would round ", q.dtype);
  for (const char* name : {"q", "k", "v", "out"}) {
    const Layout& x = problem[name];
    require(x.shape[3] <= kMaxHeadDim, name, " has ", x.shape[3], " features, and a tile holds ",
            kMaxHeadDim);
    require(x.numel() > 0 && x.alignment == 16 && x.strides[3] == 1 &&
                (x.shape[3] | x.strides[0] | x.strides[1] | x.strides[2]) % 8 == 0,
            name, " is ", x, ", whose rows aren't whole, aligned 16-byte vectors");
  }
  // The row max is taken before scaling, so the scale must be positive.
  require(!problem.has("scale") || (problem.real("scale") > 1e-30 && problem.real("scale") < 1e30),
          "scale isn't a positive float32");
  require_canonical(problem.prepared<Pattern>("mask"));
}

double tiled_seconds(const Problem& problem, const Context& context, int height, double flops_per_second) {
  const TileCount& count = TileCount::of(context, problem.prepared<Pattern>("mask"), {height, kBlockN});
  const auto tiles = static_cast<double>(count.tiles);
  require_modest(problem, "the mask's tiles", 12 * tiles * height);
  const auto heads = static_cast<double>(problem["q"].shape.drop_last(2).product());
  const double busy =
      std::min(1.0, heads * static_cast<double>(count.lengths.size()) / problem.gpu().multiprocessors);
  return 4e-6 + 4 * heads * tiles * height * kBlockN * head_dim_of(problem) / (busy * flops_per_second);
}

TiledAttention::TiledAttention(const Problem& problem, Planner& planner, Tiling tiling)
    : tiling_(tiling), head_dim_(head_dim_of(problem)) {
  const auto& mask = problem.prepared<Pattern>("mask");
  planner.note(TileCount::of(planner.context(), mask, tiling).tiles, " tiles of ", tiling.height, "x",
               tiling.width, " hold the mask's ", mask.nnz(), " entries");
  planner.uses_tensor_cores();
}

}  // namespace opsmith::sparse
