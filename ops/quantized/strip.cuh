// Turns a quantised weight into the tensor cores' A operand. The codes, less their zero points, are whole
// numbers that either half type holds exactly. The scales are applied to the sums, in float32.
#pragma once

#include "../common/registers.cuh"
#include "../common/widen_bytes.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/pdl.cuh"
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
/// once, well before they are needed, and hand them round by shuffles. Offsets have 32 bits.
template <class T, bool kShifts>
class ScaleReader {
 public:
  __device__ ScaleReader(const Weight& weight, int group, int first_row, int first_k, int piece_k)
      : weight_(weight),
        k_(kept(first_k + static_cast<int>(threadIdx.x % 4) * piece_k)),
        stride_k_(4 * piece_k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + 8 * half + static_cast<int>(threadIdx.x % 32 / 4), weight.rows - 1);
      const int block = weight.block_rows.divmod(row).quotient;
      const auto start = [&](const MatrixView& x) {
        return kept(group * static_cast<int>(x.batch_strides.inner) + block * static_cast<int>(x.row_stride));
      };
      scale_starts_[half] = start(weight.scales);
      zero_starts_[half] = start(weight.zeros);
      if constexpr (kShifts) shift_starts_[half] = start(weight.shifts);
      zeros_[half] = weight.usual_zero();
    }
  }

  /// Starts the loads of four pieces. Call it once, after `pdl_wait`.
  __device__ void fetch() {
    const int column = weight_.block_columns.divmod(min(k_, weight_.columns - 1)).quotient;
    k_ += stride_k_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](const MatrixView& x, const int (&starts)[2]) {
        return starts[half] + column * static_cast<int>(x.column_stride);
      };
      scale_bits_[half] = bits_at(weight_.scales, at(weight_.scales, scale_starts_));
      if (weight_.zeros.data)  // NOLINTNEXTLINE(bugprone-signed-char-misuse): zero points are signed
        zeros_[half] = static_cast<const int8_t*>(weight_.zeros.data)[at(weight_.zeros, zero_starts_)];
      if constexpr (kShifts) shift_bits_[half] = bits_at(weight_.shifts, at(weight_.shifts, shift_starts_));
    }
  }

  /// Prefetches the start of each row's scales to L2, which is safe before `pdl_wait`.
  __device__ void prefetch() const {
    const int column = weight_.block_columns.divmod(min(k_, weight_.columns - 1)).quotient;
    const MatrixView &scales = weight_.scales, &zeros = weight_.zeros;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int size = scales.dtype == DType::float32 ? 4 : 2;
      device::prefetch_to_l2(static_cast<const char*>(scales.data) +
                             (scale_starts_[half] + column * scales.column_stride) * size);
      if (zeros.data)
        device::prefetch_to_l2(static_cast<const char*>(zeros.data) + zero_starts_[half] +
                               column * zeros.column_stride);
    }
  }

  /// Moves to the next piece, or at first to the first.
  __device__ void advance() {
    if ((++piece_ & 3) == 0) adopt(), fetch();
  }
  __device__ PieceScales scales() const {
    return {{of_piece(now_.scales[0]), of_piece(now_.scales[1])}, of_piece(now_.zeros)};
  }
  __device__ float shift(int half) const { return of_piece(shifts_[half]); }

 private:
  template <class Value>
  __device__ Value of_piece(Value own) const {
    return __shfl_sync(~0U, own, piece_, 4);
  }

  /// The hint brings the row's next scales to L2.
  static __device__ uint32_t bits_at(const MatrixView& x, int offset) {
    const bool is_wide = x.dtype == DType::float32;
    uint32_t bits;
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0;"
        "@p ld.global.L2::256B.u32 %0, [%1]; @!p ld.global.L2::256B.u16 %0, [%1];}"
        : "=r"(bits)
        : "l"(static_cast<const char*>(x.data) + int64_t{offset} * (is_wide ? 4 : 2)), "r"(int{is_wide}));
    return bits;
  }

  __device__ void adopt() {
    const auto widened = [](uint32_t bits, DType dtype) {
      const float shifted = __uint_as_float(bits << (dtype == DType::float32 ? 0 : 16));
      return dtype == DType::float16 ? __low2float(as_pair<__half2>(bits)) : shifted;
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
  int k_, stride_k_;
  int piece_ = -1;
  int scale_starts_[2], zero_starts_[2], shift_starts_[2];
  uint32_t scale_bits_[2], shift_bits_[2];
  int zeros_[2];
  PieceScales now_{};
  float shifts_[2] = {};
};

}  // namespace opsmith::quantized
