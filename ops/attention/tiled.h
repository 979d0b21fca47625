// Host code shared by the tiled attention kernels.
#pragma once

#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {

inline constexpr int kBlockN = 64;  ///< keys in a tile
inline constexpr int kMaxHeadDim = 128;

/// Declines what tensor cores or tiles can't take.
void require_tiled(const Problem& problem);

double tiled_seconds(const Problem& problem, const Context& context, int height, double flops_per_second);

/// A plan that reads the mask as tiles.
class TiledAttention : public Plan {
 public:
  void prepare(const Context& context, const Call& call) const override { tiles(context, call); }

 protected:
  TiledAttention(const Problem& problem, Planner& planner, Tiling tiling);
  const TilesView& tiles(const Context& context, const Call& call) const {
    return Tiles::of(context, call.prepared<Pattern>("mask"), tiling_).view;
  }

  Tiling tiling_;
  int head_dim_;
};

}  // namespace opsmith::sparse
