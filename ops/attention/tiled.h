// Host code shared by the tiled attention kernels.
#pragma once

#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {

inline constexpr int kBlockN = 64;  ///< keys in a tile
inline constexpr int kMaxHeadDim = 128;

/// Declines what tensor cores or tiles can't take.
void require_tiled(const Problem& problem);

/// The head dimension that the kernel is compiled for: 64 or 128.
int head_dim_of(const Problem& problem);

double tiled_seconds(const Problem& problem, const Context& context, int height, double flops_per_second);

void explain_tiles(const Problem& problem, Planner& planner, Tiling tiling);

}  // namespace opsmith::sparse
