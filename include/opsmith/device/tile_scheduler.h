#pragma once

#include "opsmith/gemm_call.h"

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
struct TileScheduler {
  uint32_t tiles_m = 1;  ///< pairs count once
  uint32_t tiles_n = 1;
  uint32_t splits = 1;
  uint32_t band = 1;  ///< rows of tiles that are walked together, column by column
  uint32_t count = 1;
  Pairing pairing = Pairing::none;

  OPSMITH_HOST_DEVICE int cluster() const { return pairing == Pairing::none ? 1 : 2; }

  OPSMITH_HOST_DEVICE Tile tile(uint32_t index, int place_in_pair) const {
    const uint32_t matrix = index / (tiles_m * tiles_n);
    const uint32_t in_matrix = index - matrix * (tiles_m * tiles_n);
    const uint32_t band_index = in_matrix / (band * tiles_n);
    const uint32_t in_band = in_matrix - band_index * (band * tiles_n);
    const uint32_t first_row = band_index * band;
    const uint32_t rows = tiles_m - first_row < band ? tiles_m - first_row : band;
    const int m = static_cast<int>(first_row + in_band % rows);
    const int column = static_cast<int>(in_band / rows);
    // Every other band runs backwards, and so starts on the columns that are still in L2.
    const int n = band_index & 1 ? static_cast<int>(tiles_n) - 1 - column : column;
    return {.m = pairing == Pairing::along_m ? 2 * m + place_in_pair : m,
            .n = pairing == Pairing::along_n ? 2 * n + place_in_pair : n,
            .split = static_cast<int>(matrix % splits),
            .batch = static_cast<int>(matrix / splits)};
  }
};

}  // namespace opsmith::device
