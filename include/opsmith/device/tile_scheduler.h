#pragma once

#include "opsmith/device/divisor.h"

namespace opsmith::device {

/// Two blocks of a cluster can take neighbouring tiles, and each load half of the operand that they share.
enum class Pairing : uint8_t { none, along_m, along_n };

/// One block's share of the work: a tile of the output, summed over one slice of K.
struct Tile {
  int m;  ///< in tiles
  int n;
  int split;
  int batch;
};

/// Numbers the tiles so that those in flight together form a near square, whose operands stay in L2.
/// A pair of tiles has one number. Persistent blocks take every so many, so the order is fixed.
class TileScheduler {
 public:
  TileScheduler() = default;
  /// Pairs count once. `band` rows of tiles are walked together, column by column.
  TileScheduler(Pairing pairing, int64_t tiles_m, int64_t tiles_n, int64_t band, int splits, int64_t batches)
      : tiles_m(static_cast<uint32_t>(tiles_m)),
        tiles_n(static_cast<uint32_t>(tiles_n)),
        count(static_cast<uint32_t>(tiles_m * tiles_n * splits * batches)),
        pairing(pairing),
        per_matrix_(tiles_m * tiles_n),
        per_band_(band * tiles_n),
        band_(band),
        short_band_(tiles_m % band),
        splits_(splits) {}

  OPSMITH_HOST_DEVICE int cluster() const { return pairing == Pairing::none ? 1 : 2; }

  OPSMITH_HOST_DEVICE Tile tile(uint32_t index, int place_in_pair) const {
    uint32_t split = per_matrix_.take_from(index);
    const uint32_t batch = splits_.take_from(split);
    const uint32_t band = per_band_.take_from(index);
    const uint32_t first_row = band * band_.value();
    const Divisor rows = first_row + band_.value() > tiles_m ? short_band_ : band_;
    const uint32_t column = rows.take_from(index);
    const auto m = static_cast<int>(first_row + index);
    // Every other band runs backwards, and so starts on the columns that are still in L2.
    const auto n = static_cast<int>(band & 1 ? tiles_n - 1 - column : column);
    return {.m = pairing == Pairing::along_m ? 2 * m + place_in_pair : m,
            .n = pairing == Pairing::along_n ? 2 * n + place_in_pair : n,
            .split = static_cast<int>(split),
            .batch = static_cast<int>(batch)};
  }

  uint32_t tiles_m = 1;
  uint32_t tiles_n = 1;
  uint32_t count = 1;
  Pairing pairing = Pairing::none;

 private:
  Divisor per_matrix_, per_band_, band_, short_band_, splits_;
};

}  // namespace opsmith::device
