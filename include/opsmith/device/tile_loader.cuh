#pragma once

#include "opsmith/device/hopper_parameters.h"
#include "opsmith/device/tma.cuh"

namespace opsmith::device {

/// One producer warp's share of a stage's TMA loads. Two warps serve each operand, because one thread issuing
/// every box would be slower than the tensor cores on a narrow tile.
class TileLoader {
 public:
  __device__ TileLoader(const HopperParameters& p, int warp, int cta_rank) : loads_b_(warp >= 2) {
    const OperandLoad& load = loads_b_ ? p.b_load : p.a_load;
    const int box = load.multicast ? warp % 2 * 2 + cta_rank : warp % 2;
    // A gated product takes its second box from the up weight.
    const bool up = loads_b_ && p.call.gated && box > 0;
    const BatchIndex& strides = (up ? p.call.up : loads_b_ ? p.call.b : p.call.a).batch_strides;
    map_ = up ? &p.up : loads_b_ ? &p.b : &p.a;
    copies_ = (box < load.boxes) + (!load.multicast && box + 2 < load.boxes);
    row_in_tile_ = up ? 0 : box * load.box_rows;
    offset_ = ((loads_b_ ? p.tile_m : 0) + box * load.box_rows) * kSwizzleBytes;
    has_inner_ = strides.inner != 0;
    has_outer_ = strides.outer != 0;
    mn_major_ = load.mn_major;
    multicast_ = load.multicast;
  }

  __device__ bool loads_b() const { return loads_b_; }
  __device__ bool idle() const { return copies_ == 0; }

  __device__ void begin_tile(BatchIndex batch, int first_row) {
    row_ = first_row + row_in_tile_;
    inner_ = has_inner_ ? static_cast<int>(batch.inner) : 0;
    outer_ = has_outer_ ? static_cast<int>(batch.outer) : 0;
  }

  __device__ void copy(int k, char* stage, uint64_t* barrier) const {
    char* to = stage + offset_;
    if (idle()) return;
    if (multicast_) {
      tma_load_multicast(*map_, barrier, to, x(k), y(k), inner_, outer_);
      return;
    }
    tma_load(*map_, barrier, to, x(k), y(k), inner_, outer_);
    if (copies_ == 1) return;
    tma_load(*map_, barrier, to + kNext * kSwizzleBytes, row_ + kNext, k, inner_, outer_);
  }

  /// Prefetches this warp's boxes to L2.
  __device__ void prefetch(int k) const {
    for (int i = 0; i < copies_; ++i)
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(map_, x(k) + i * kNext, y(k), inner_, outer_);
  }

 private:
  /// The rows between a warp's two boxes. Only an MN-major tile, whose boxes are 64 wide, needs two.
  static constexpr int kNext = 2 * 64;

  __device__ int x(int k) const { return mn_major_ ? row_ : k; }
  __device__ int y(int k) const { return mn_major_ ? k : row_; }

  const TensorMap* map_;
  int copies_;
  int row_in_tile_;
  int offset_;  ///< in a stage
  int row_ = 0;
  int inner_ = 0;
  int outer_ = 0;
  bool loads_b_, has_inner_, has_outer_, mn_major_, multicast_;
};

}  // namespace opsmith::device
