// The families of dtypes that the Hopper GEMM is compiled for. Each picks its loop at run time, once a tile.
#pragma once

#include "opsmith/device/wgmma.cuh"

namespace opsmith::device {

/// For sums that aren't kept as floats: `unpack(register, floats, index)` converts each when the loop ends.
template <class Mma, class Tile, class Issued, class Unpack>
__device__ void multiply_and_unpack(StageReader& reader, Tile& tile, const Issued& issued,
                                    const Unpack& unpack) {
  typename Mma::Registers sums[Tile::kSlices] = {};  // left undefined, they would hold registers all the time
  multiply<Mma>(reader, sums, issued);
#pragma unroll
  for (int slice = 0; slice < Tile::kSlices; ++slice) {
#pragma unroll
    for (int i = 0; i < Mma::kRegisters; ++i) unpack(sums[slice][i], tile.values[slice], i);
  }
}

/// float16 and bfloat16, with either operand transposed.
struct HalfMath {
  static constexpr bool kScaled = false;

  template <class Tile, class Issued>
  static __device__ void run(const HopperParameters& p, StageReader& reader, Tile& tile,
                             const Issued& issued) {
    if constexpr (Tile::kColumns % 64 == 0) {
      if (p.b_load.mn_major) return with_b<Major::MN>(p, reader, tile, issued);
    }
    with_b<Major::K>(p, reader, tile, issued);
  }

 private:
  template <Major kB, class Tile, class Issued>
  static __device__ void with_b(const HopperParameters& p, StageReader& reader, Tile& tile,
                                const Issued& issued) {
    if (p.a_load.mn_major) return with_both<Major::MN, kB>(p, reader, tile, issued);
    with_both<Major::K, kB>(p, reader, tile, issued);
  }

  template <Major kA, Major kB, class Tile, class Issued>
  static __device__ void with_both(const HopperParameters& p, StageReader& reader, Tile& tile,
                                   const Issued& issued) {
    using cute::bfloat16_t;
    using cute::half_t;
    constexpr int kN = Tile::kColumns;
    if constexpr (kN == kHalfSumColumns && Tile::kSlices == 1) {
      if (p.math == Math::f16_half_sums) {
        return multiply_and_unpack<Wgmma<half_t, half_t, half_t, kN, kA, kB>>(
            reader, tile, issued, [](uint32_t pair, float* values, int i) {
              const float2 both = __half22float2(reinterpret_cast<const __half2&>(pair));
              values[2 * i] = both.x;
              values[2 * i + 1] = both.y;
            });
      }
    }
    if (p.math == Math::bf16) {
      multiply<Wgmma<bfloat16_t, bfloat16_t, float, kN, kA, kB>>(reader, tile.values, issued);
    } else {
      multiply<Wgmma<half_t, half_t, float, kN, kA, kB>>(reader, tile.values, issued);
    }
  }
};

/// int8 and fp8, which must be contiguous along K.
struct ByteMath {
  static constexpr bool kScaled = true;

  template <class Tile, class Issued>
  static __device__ void run(const HopperParameters& p, StageReader& reader, Tile& tile,
                             const Issued& issued) {
    using E4 = cute::float_e4m3_t;
    using E5 = cute::float_e5m2_t;
    if constexpr (Tile::kColumns <= kWidestPromoted) {
      if (p.math == Math::e4m3_e4m3) return fp8<E4, E4>(reader, tile, issued);
      if (p.math == Math::e4m3_e5m2) return fp8<E4, E5>(reader, tile, issued);
      if (p.math == Math::e5m2_e4m3) return fp8<E5, E4>(reader, tile, issued);
      if (p.math == Math::e5m2_e5m2) return fp8<E5, E5>(reader, tile, issued);
    }
    // An int32 result travels to memory as the bits of floats.
    const bool exact = p.call.out.dtype == DType::int32;
    multiply_and_unpack<Wgmma<int8_t, int8_t, int32_t, Tile::kColumns>>(
        reader, tile, issued, [exact](uint32_t sum, float* values, int i) {
          values[i] = exact ? __uint_as_float(sum) : static_cast<float>(static_cast<int32_t>(sum));
        });
  }

 private:
  template <class A, class B, class Tile, class Issued>
  static __device__ void fp8(StageReader& reader, Tile& tile, const Issued& issued) {
    multiply_promoting<Wgmma<A, B, float, Tile::kColumns>, false>(reader, tile.values, issued);
  }
};

/// float32, which must be contiguous along K: rounded to TF32, or split in two for full accuracy.
struct FloatMath {
  static constexpr bool kScaled = false;

  template <class Tile, class Issued>
  static __device__ void run(const HopperParameters& p, StageReader& reader, Tile& tile,
                             const Issued& issued) {
    using Mma = Wgmma<cute::tfloat32_t, cute::tfloat32_t, float, Tile::kColumns>;
    if constexpr (Tile::kColumns <= kWidestPromoted) {
      if (p.math == Math::split_tf32) return multiply_promoting<Mma, true>(reader, tile.values, issued);
    }
    multiply<Mma>(reader, tile.values, issued);
  }
};

}  // namespace opsmith::device
