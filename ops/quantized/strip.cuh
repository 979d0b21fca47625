// Turns a quantised weight into the tensor cores' A operand. The codes, less their zero points, are whole
// numbers that either half type holds exactly. The scales are applied to the sums, in float32.
#pragma once

#include "../common/widen_bytes.h"
#include "opsmith/device/fragment.cuh"
#include "opsmith/device/mma_sync.cuh"
#include "weight.h"

namespace opsmith::quantized {

inline constexpr int kStripRows = 16;
inline constexpr int kStepK = kPackedColumns;  ///< the columns of a pipeline stage
inline constexpr int kChunkK = 32;

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

/// What `Strip` adds to each code on its way to T, and so subtracts with the zero point.
template <class T>
__device__ float bias_of(Format format) {
  if constexpr (std::is_same_v<T, __half>) return format == Format::int4 ? 1024 : kInt8Bias;
  return format == Format::int4 ? 128 : 0;
}

/// For a thread's two rows of a strip, in one piece of K.
struct PieceScales {
  float scales[2];
  uint32_t zeros;  ///< a pair of T, with the bias
};

/// A warp's 16 rows by 128 columns, in shared memory. Rows of bytes have the 128-byte swizzle.
template <class T, Format kFormat>
class Strip {
 public:
  __device__ explicit Strip(const char* shared) : shared_(shared) {
    if constexpr (kFormat == Format::int4) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        reinterpret_cast<uint4&>(words_[half]) =
            reinterpret_cast<const uint4*>(shared)[32 * half + threadIdx.x % 32];
    }
  }

  /// Gives the two steps of 16 columns in a chunk, whose number must be known at compile time.
  __device__ void decode(int chunk, uint32_t zeros, uint32_t (*to)[4]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i % 2;
      const auto zero = as_pair<Pair<T>>(__byte_perm(zeros, 0, half ? 0x3232 : 0x1010));
      to[i / 4][i % 4] = bits_of(pair(chunk, half, i / 2, zero));
    }
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;

  /// Computes (x & mask) | bits in one instruction, which the compiler won't do with two constants.
  static __device__ Pair<T> masked(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return as_pair<Pair<T>>(x);
  }

  __device__ Pair<T> pair(int chunk, int half, int place, Pair<T> zero) const {
    if constexpr (kFormat == Format::int4) {
      return masked(words_[half][chunk] >> 4 * place, 0x000f000f, kIsHalf ? 0x64006400 : 0x43004300) - zero;
    } else {
      const int row = threadIdx.x % 32 / 4;
      const char* vector = shared_ + (row + 8 * half) * kStepK + ((2 * chunk + place / 2) ^ row) * 16;
      const uint32_t bytes = reinterpret_cast<const uint16_t*>(vector)[place % 2 * 4 + threadIdx.x % 4];
      if constexpr (kFormat == Format::e4m3 && kIsHalf) {
        return widen_e4m3(bytes);
      } else if constexpr (kFormat == Format::e4m3) {
        return __float22bfloat162_rn(__half22float2(widen_e4m3(bytes)));
      } else if constexpr (kIsHalf) {
        return widen_biased_int8(bytes) - zero;
      } else {
        // bfloat16 has room for seven bits, so the sign bit goes apart, as 128 or 256.
        const uint32_t spread = __byte_perm(bytes, 0, 0x4140);
        return masked(spread, 0x007f007f, 0x43004300) - masked(spread, 0x00800080, 0x43004300) - zero;
      }
    }
  }

  const char* shared_;
  alignas(16) uint32_t words_[2][4];
};

/// Reads a strip's scales for consecutive pieces of K. The four lanes that share a row load four pieces at
/// once, well before they are needed, and hand them round by shuffles.
template <class T, bool kShifts>
class ScaleReader {
 public:
  __device__ ScaleReader(const Weight& weight, int group, int first_row, int first_k, int piece_k)
      : weight_(weight), group_(group), k_(first_k + threadIdx.x % 4 * piece_k), piece_k_(piece_k) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half] =
          weight.block_rows
              .divmod(min(first_row + 8 * half + static_cast<int>(threadIdx.x % 32 / 4), weight.rows - 1))
              .quotient;
    fetch();
  }

  __device__ PieceScales next() {
    if (++piece_ % 4 == 0) adopt(), fetch();
    return {{of_piece(now_.scales[0]), of_piece(now_.scales[1])}, of_piece(now_.zeros)};
  }
  /// Of the piece that `next` gave last.
  __device__ float shift(int half) const { return of_piece(shifts_[half]); }

 private:
  template <class Value>
  __device__ Value of_piece(Value own) const {
    return __shfl_sync(~0U, own, piece_, 4);
  }

  __device__ void fetch() {
    const uint32_t column = weight_.block_columns.divmod(min(k_, weight_.columns - 1)).quotient;
    k_ += 4 * piece_k_;
    const auto bits = [&](const MatrixView& x, int half) -> uint32_t {
      const int64_t at = x.offset({0, group_}, rows_[half], column);
      if (x.dtype == DType::float32) return static_cast<const uint32_t*>(x.data)[at];
      return static_cast<const uint16_t*>(x.data)[at];
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_bits_[half] = bits(weight_.scales, half);
      zeros_[half] = weight_.usual_zero();
      if (weight_.zeros.data) zeros_[half] = *weight_.zeros.at<int8_t>({0, group_}, rows_[half], column);
      if constexpr (kShifts) shift_bits_[half] = bits(weight_.shifts, half);
    }
  }

  __device__ void adopt() {
    const auto widened = [](uint32_t bits, DType dtype) {
      return dtype == DType::float32 ? __uint_as_float(bits) : device::widen_pair(bits, dtype).x;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      now_.scales[half] = widened(scale_bits_[half], weight_.scales.dtype);
      if constexpr (kShifts) shifts_[half] = widened(shift_bits_[half], weight_.shifts.dtype);
    }
    const float bias = bias_of<T>(weight_.format);
    now_.zeros = device::pack<T>(bias + zeros_[0], bias + zeros_[1]);
  }

  const Weight& weight_;
  int group_, k_, piece_k_;
  int piece_ = -1;
  uint32_t rows_[2];  ///< of blocks
  uint32_t scale_bits_[2], shift_bits_[2];
  int zeros_[2];
  PieceScales now_{};
  float shifts_[2] = {};
};

}  // namespace opsmith::quantized
