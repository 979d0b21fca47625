// What the host tells the Hopper GEMM. Only the shape of a warpgroup's accumulators is fixed at compile time:
// everything here is chosen at run time, which keeps the kernels few and the build short.
#pragma once

#include "opsmith/device/gemm_call.h"
#include "opsmith/device/tile_scheduler.h"

namespace opsmith::device {

inline constexpr int kHopperThreads = 384;  ///< a producer warpgroup and two consumers
inline constexpr int kConsumerWarps = 8;
inline constexpr int kConsumerThreads = 32 * kConsumerWarps;
inline constexpr int kSwizzleBytes = 128;  ///< of K in one stage: one row of the 128-byte swizzle
inline constexpr int kMaxStages = 16;
// Shared memory holds the barriers, the stages, then each consumer warp's buffers for its results.
inline constexpr int kHeaderBytes = 1024;
inline constexpr int kBufferBytes = 16 * kSwizzleBytes;
inline constexpr int kMaxBuffers = 4;

/// Whether a warpgroup's sums leave enough registers for a second block on the SM.
OPSMITH_HOST_DEVICE constexpr bool fits_two_ctas(int rows, int columns) { return rows * columns <= 64 * 64; }

/// How operands are multiplied and summed.
enum class Math : uint8_t {
  bf16,
  f16,
  f16_acc_f16,
  tf32,
  split_tf32,  ///< float32 as a high and a low TF32 part, in alternate stages
  int8,
  e4m3_e4m3,
  e4m3_e5m2,
  e5m2_e4m3,
  e5m2_e5m2,
};

/// A second set of accumulators, for promotion, fits in registers only up to this width.
inline constexpr int kWidestPromoted = 128;
/// Half sums run no faster on Hopper and only save power, so just this 64-row shape is compiled for them.
inline constexpr int kHalfAccumulatorColumns = 256;

/// How one operand's tile is copied: in pieces, which the blocks of a pair share out if both need them.
struct OperandLoad {
  int boxes = 1;
  int box_rows = 0;  ///< along M or N
  bool mn_major = false;
  bool multicast = false;
};

/// The width of the piece of a tile, `columns` wide, that the epilogue stores at once.
OPSMITH_HOST_DEVICE constexpr int subtile_columns(int columns, int element_bytes) {
  const int widest = kSwizzleBytes / element_bytes;
  return columns % widest == 0 ? widest : columns % 32 == 0 ? 32 : 16;
}

/// Which matrix, if any, is copied into the warps' buffers while the product is made.
enum class SourceLoad : uint8_t { none, addend, residual };

struct HopperParameters {
  TensorMap a, b, up, out;
  TileScheduler scheduler;
  FastDivmod inner_batches;
  OperandLoad a_load, b_load;
  int tile_m = 0;
  int k_tiles = 0;  ///< stages that one tile takes
  int tile_k = 0;   ///< elements in each
  int stages = 0;
  int buffers = 0;     ///< of each consumer warp
  int prefetched = 0;  ///< stages of each operand that a block asks L2 for before it may load
  float alpha = 1;
  float beta = 1;
  Math math = Math::bf16;
  SourceLoad source_load = SourceLoad::none;
  bool pingpong = false;  ///< each consumer has tiles of its own, and stores one while the other multiplies
  bool partial_sums = false;  ///< `out` is indexed by (split, batch), and a later kernel finishes it
  bool tma_store = false;
  bool bare = false;  ///< the sums are only rounded to 16 bits, and stored by TMA
  GemmCall call;
};

}  // namespace opsmith::device
