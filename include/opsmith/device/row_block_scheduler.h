// How persistent blocks share out the bands of a sparse matrix, each of which is needed once for every group:
// a slab of the dense operand, or a head.
#pragma once

#include "opsmith/device/types.h"

namespace opsmith::device {

/// One band of one group.
struct RowBlock {
  int batch;
  int index;
  int first;  ///< of its tiles
  int count;
};

/// Groups go in order, so that L2 holds their data. Within one, bands go by length, starting `shift` further
/// on than in the group before. Blocks take them back and forth.
struct RowBlockScheduler {
  OPSMITH_HOST_DEVICE uint32_t item(uint32_t cta, uint32_t round) const {
    return round * ctas + (round % 2 ? ctas - 1 - cta : cta);
  }
  /// An item's place among the bands, by length.
  OPSMITH_HOST_DEVICE uint32_t rank(uint32_t item) const {
    return (item + item / row_blocks % row_blocks * shift) % row_blocks;
  }

#ifdef __CUDACC__
  /// A whole warp calls `visit(row_block)` for each of a block's. Its lanes look up 32 of them at once.
  template <class View, class Visit>
  __device__ void for_each(const View& view, uint32_t cta, const Visit& visit) const {
    const int rounds = items / ctas + (item(cta, items / ctas) < items);
    RowBlock own{};
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (round % 32 == 0) {
        const uint32_t ahead = item(cta, min(round + static_cast<int>(threadIdx.x % 32), rounds - 1));
        own.batch = ahead / row_blocks;
        own.index = view.longest_first[rank(ahead)];
        own.first = view.offsets[own.index];
        own.count = view.offsets[own.index + 1] - own.first;
      }
      const auto from_lane = [&](int value) { return __shfl_sync(~0u, value, round % 32); };
      visit(RowBlock{from_lane(own.batch), from_lane(own.index), from_lane(own.first), from_lane(own.count)});
    }
  }
#endif

  uint32_t items;
  uint32_t row_blocks;
  uint32_t ctas;
  uint32_t shift;
};

}  // namespace opsmith::device
