// Assigns the row blocks of a sparse matrix to persistent CTAs. Each row block is processed once per batch,
// which is an M tile of the dense operand, or an attention head.
#pragma once

#include "opsmith/device/types.h"

namespace opsmith::device {

/// One work item.
struct RowBlock {
  int batch;
  int index;
  int first;  ///< the index of its first tile
  int count;
};

/// Batches run in order, so that their data stays in L2. Within a batch, row blocks run longest first,
/// rotated by `shift` from the previous batch. CTAs take items in a snake order, which balances their loads.
struct RowBlockScheduler {
  OPSMITH_HOST_DEVICE uint32_t item(uint32_t cta, uint32_t round) const {
    return round * ctas + (round % 2 ? ctas - 1 - cta : cta);
  }
  /// The position of an item's row block in the order by length.
  OPSMITH_HOST_DEVICE uint32_t rank(uint32_t item) const {
    return (item + item / row_blocks % row_blocks * shift) % row_blocks;
  }

  uint32_t items;
  uint32_t row_blocks;
  uint32_t ctas;
  uint32_t shift;
};

#ifdef __CUDACC__
/// This CTA's row blocks, from a format's `view.offsets` and `view.longest_first`.
template <class View>
struct CtaRowBlocks {
  const RowBlockScheduler& scheduler;
  const View& view;

  /// A whole warp must call this, because its lanes look up 32 items at once.
  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    const uint32_t whole_rounds = scheduler.items / scheduler.ctas;
    const int rounds = whole_rounds + (scheduler.item(blockIdx.x, whole_rounds) < scheduler.items);
    RowBlock own{};
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (round % 32 == 0) {
        const uint32_t ahead =
            scheduler.item(blockIdx.x, min(round + static_cast<int>(threadIdx.x % 32), rounds - 1));
        own.batch = ahead / scheduler.row_blocks;
        own.index = view.longest_first[scheduler.rank(ahead)];
        own.first = view.offsets[own.index];
        own.count = view.offsets[own.index + 1] - own.first;
      }
      const auto from_lane = [&](int value) { return __shfl_sync(~0u, value, round % 32); };
      visit(RowBlock{from_lane(own.batch), from_lane(own.index), from_lane(own.first), from_lane(own.count)});
    }
  }
};
#endif

}  // namespace opsmith::device
