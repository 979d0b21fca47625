#pragma once

#include <span>

#include "../passes/split_k.h"
#include "parameters.h"

namespace opsmith::strided {

inline constexpr int kLongestStage = 8192;

/// The product as the kernel takes it, with no more columns than rows. It declines what the kernel can't do.
Gemm product_of(const Problem& problem);

/// One configuration.
struct Tiling {
  WorkerShape worker;
  int down = 1, across = 1;  ///< workers in a block's tile
  int parts = 1;             ///< workers that split K within a block
  int matrices = 1;          ///< of the batch, for each block
  int splits = 1;            ///< blocks that split K
  int depth = 16;            ///< the terms in a stage

  static Tiling from(const Config& config);
  Config config() const;
  int threads() const;
};

/// What follows from a tiling: the kernel's parameters apart from the call, and its grid.
struct Schedule {
  /// With `avoids_conflicts`, it takes the time to find pitches that suit shared memory's banks.
  Schedule(const Gemm& gemm, const Tiling& tiling, const Gpu& gpu, bool avoids_conflicts);

  Parameters fixed{};
  int64_t blocks;
  int64_t turns;  ///< of a block's mainloop
  int64_t shared_bytes;
  int resident;  ///< blocks on an SM
};

Cost cost_of(const Problem& problem, const Gemm& gemm, const Tiling& tiling, const Schedule& schedule);
void offer_tilings(const Problem& problem, std::span<const WorkerShape> workers, Offers& offers);

}  // namespace opsmith::strided
