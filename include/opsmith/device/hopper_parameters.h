// The Hopper GEMM's run-time parameters. Only the accumulators' shape is fixed at compile time, which keeps
// the kernels few and the build short.
#pragma once

#include "opsmith/device/float_split.h"
#include "opsmith/device/gemm_call.h"
#include "opsmith/device/tensor_map.h"
#include "opsmith/device/tile_scheduler.h"

namespace opsmith::device {

inline constexpr int kHopperThreads = 384;  ///< a producer warpgroup and two consumers
inline constexpr int kConsumerWarps = 8;
inline constexpr int kConsumerThreads = 32 * kConsumerWarps;
inline constexpr int kSwizzleBytes = 128;  ///< a stage's extent along K: one row of the 128-byte swizzle
inline constexpr int kMaxStages = 16;
// Shared memory holds a header with the barriers, then the pipeline stages, then the epilogue's buffers.
inline constexpr int kHeaderBytes = 1024;
inline constexpr int kBufferBytes = 16 * kSwizzleBytes;
inline constexpr int kMaxBuffers = 4;

/// Whether accumulators of this shape leave enough registers for a second CTA on the SM.
OPSMITH_HOST_DEVICE constexpr bool fits_two_ctas(int rows, int columns) { return rows * columns <= 64 * 64; }

/// How operands are multiplied and summed.
enum class Math : uint8_t {
  bf16,
  f16,
  f16_acc_f16,
  tf32,
  split,  ///< float32 as a high and a low part, in alternate stages
  int8,
  e4m3_e4m3,
  e4m3_e5m2,
  e5m2_e4m3,
  e5m2_e5m2,
};

/// A second set of accumulators, for promotion, fits in registers only up to this width.
inline constexpr int kWidestPromoted = 128;
/// float16 accumulation only saves power on Hopper, so it is compiled for just this 64-row shape.
inline constexpr int kHalfAccumulatorColumns = 256;

/// An operand's tile is loaded as TMA boxes. With `multicast`, each CTA of a cluster loads half of them.
struct OperandLoad {
  int boxes = 1;
  int box_rows = 0;  ///< along M or N
  bool mn_major = false;
  bool multicast = false;
};

/// The width of the subtile that the epilogue stores at once, for a tile `columns` wide.
OPSMITH_HOST_DEVICE constexpr int subtile_columns(int columns, int element_bytes) {
  const int widest = kSwizzleBytes / element_bytes;
  return columns % widest == 0 ? widest : columns % 32 == 0 ? 32 : 16;
}

/// Which matrix, if any, is loaded into the epilogue's buffers during the mainloop.
enum class SourceLoad : uint8_t { none, addend, residual };

struct HopperParameters {
  TensorMap a, b, up, out;
  TileScheduler scheduler;
  FastDivmod inner_batches;
  OperandLoad a_load, b_load;
  int tile_m = 0;
  int k_tiles = 0;  ///< mainloop iterations for one output tile
  int tile_k = 0;   ///< elements of K in each
  int stages = 0;
  int buffers = 0;     ///< epilogue buffers for each consumer warp
  int prefetched = 0;  ///< K tiles that are prefetched to L2 before `pdl_wait`
  float alpha = 1;
  float beta = 1;
  Math math = Math::bf16;
  SourceLoad source_load = SourceLoad::none;
  bool pingpong = false;      ///< consumers take whole tiles, and one stores while the other multiplies
  bool partial_sums = false;  ///< split-K: `out` is indexed by (split, batch)
  bool tma_store = false;
  bool bare = false;                    ///< the epilogue only rounds to 16 bits and stores by TMA
  const FloatSplit* verdict = nullptr;  ///< for Math::split; it may be read only after `pdl_wait`
  GemmCall call;
};

}  // namespace opsmith::device
