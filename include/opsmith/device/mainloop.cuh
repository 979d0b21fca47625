// The Hopper GEMM's mainloops, and the families of dtypes that it is compiled for. A family picks its
// mainloop at run time, once per tile.
#pragma once

#include "opsmith/device/wgmma.cuh"

namespace opsmith::device {

/// Accumulates on the tensor cores, always with one stage's WGMMAs in flight. It calls `issued` after issuing
/// the last of them.
template <class Mma, int kSlices, class Issued>
__device__ void mainloop(PipelineConsumer& consumer, typename Mma::Registers (&acc)[kSlices],
                         const Issued& issued) {
  const Mma mma(consumer);
  int previous = 0;
  int k_tile = 0;
  // If the loop could be skipped, ptxas would serialise the WGMMAs.
#pragma unroll 1
  do {
    const int stage = consumer.wait();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) mma.gemm(acc[slice], slice, stage, stage, k_tile > 0);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (k_tile > 0) consumer.release(previous);
    previous = stage;
  } while (++k_tile < consumer.k_tiles);
  issued();
  cute::warpgroup_wait<0>();
  consumer.release(previous);
#pragma unroll
  for (auto& slice : acc) Mma::fence(slice);
}

/// Tensor cores truncate as they accumulate, fp8's to about 14 bits. This mainloop accumulates only one stage
/// on them, and promotes that partial result to float32 while the other warpgroup has the tensor cores. With
/// `kSplit` (3xTF32), stages alternate between high and low parts, and low × low is dropped.
template <class Mma, bool kSplit, int kSlices, class Issued>
__device__ void promoting_mainloop(PipelineConsumer& consumer, typename Mma::Registers (&acc)[kSlices],
                                   const Issued& issued) {
  const Mma mma(consumer);
#pragma unroll
  for (auto& slice : acc) {
#pragma unroll
    for (float& value : slice) value = 0;
  }
  typename Mma::Registers partial = {};
#pragma unroll 1
  for (int k_tile = 0; k_tile < consumer.k_tiles; k_tile += kSplit ? 2 : 1) {
    const int high = consumer.wait();
    const int low = kSplit ? consumer.wait() : high;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Mma::fence(partial);
      cute::warpgroup_arrive();
      if constexpr (kSplit) {
        mma.gemm(partial, slice, low, high, false);
        mma.gemm(partial, slice, high, low, true);
      }
      mma.gemm(partial, slice, high, high, kSplit);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      Mma::fence(partial);
      if (slice == kSlices - 1) {
        consumer.release(high);
        if constexpr (kSplit) consumer.release(low);
      }
#pragma unroll
      for (int i = 0; i < Mma::kRegisters; ++i) acc[slice][i] += partial[i];
    }
  }
  issued();
}

/// Three products of float16 parts, in alternate stages. The cross terms are too small for truncation to
/// matter, so they stay on the tensor cores, which work on them while high × high is promoted.
template <class Mma, class Issued>
__device__ void halves_mainloop(PipelineConsumer& consumer, typename Mma::Registers& acc, float unscale,
                                const Issued& issued) {
  const Mma mma(consumer);
  typename Mma::Registers partial = {};
  typename Mma::Registers cross = {};
#pragma unroll
  for (float& value : acc) value = 0;
  int k_tile = 0;
#pragma unroll 1
  do {
    const int high = consumer.wait();
    const int low = consumer.wait();
    Mma::fence(cross);
    // Promoting after all 64 terms would leave twice cuBLAS's error in sums of one sign.
    const auto promote = [&]<int kFirst>(int a_stage, int b_stage) {
      Mma::fence(partial);
      cute::warpgroup_arrive();
      mma.template gemm<kFirst, kFirst + 2>(partial, 0, high, high, false);
      cute::warpgroup_commit_batch();
      mma.gemm(cross, 0, a_stage, b_stage, true);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      Mma::fence(partial);
#pragma unroll
      for (int i = 0; i < Mma::kRegisters; ++i) acc[i] += partial[i];
    };
    promote.template operator()<0>(low, high);
    promote.template operator()<2>(high, low);
    cute::warpgroup_wait<0>();
    Mma::fence(cross);
    consumer.release(high);
    consumer.release(low);
  } while ((k_tile += 2) < consumer.k_tiles);
  issued();
#pragma unroll
  for (int i = 0; i < Mma::kRegisters; ++i)
    acc[i] = fmaf(cross[i], 1 / FloatSplit::kLowScale, acc[i]) * unscale;
}

/// A mainloop with int32 or float16 accumulators. `unpack(register, floats, index)` converts them at its end.
template <class Mma, class Acc, class Issued, class Unpack>
__device__ void converting_mainloop(PipelineConsumer& consumer, Acc& acc, const Issued& issued,
                                    const Unpack& unpack) {
  typename Mma::Registers raw[Acc::kSlices] = {};  // uninitialised, they would stay live throughout
  mainloop<Mma>(consumer, raw, issued);
#pragma unroll
  for (int slice = 0; slice < Acc::kSlices; ++slice) {
#pragma unroll
    for (int i = 0; i < Mma::kRegisters; ++i) unpack(raw[slice][i], acc.values[slice], i);
  }
}

/// float16 and bfloat16, with either operand transposed.
struct HalfMath {
  static constexpr bool kScaled = false;

  template <class Acc, class Issued>
  static __device__ void run(const HopperParameters& p, PipelineConsumer& consumer, Acc& acc,
                             const Issued& issued) {
    if constexpr (Acc::kColumns % 64 == 0) {
      if (p.b_load.mn_major) return with_b<Major::MN>(p, consumer, acc, issued);
    }
    with_b<Major::K>(p, consumer, acc, issued);
  }

 private:
  template <Major kB, class Acc, class Issued>
  static __device__ void with_b(const HopperParameters& p, PipelineConsumer& consumer, Acc& acc,
                                const Issued& issued) {
    if (p.a_load.mn_major) return with_both<Major::MN, kB>(p, consumer, acc, issued);
    with_both<Major::K, kB>(p, consumer, acc, issued);
  }

  template <Major kA, Major kB, class Acc, class Issued>
  static __device__ void with_both(const HopperParameters& p, PipelineConsumer& consumer, Acc& acc,
                                   const Issued& issued) {
    using cute::bfloat16_t;
    using cute::half_t;
    constexpr int kN = Acc::kColumns;
    if constexpr (kN == kHalfAccumulatorColumns && Acc::kSlices == 1) {
      if (p.math == Math::f16_acc_f16) {
        return converting_mainloop<Wgmma<half_t, half_t, half_t, kN, kA, kB>>(
            consumer, acc, issued, [](uint32_t pair, float* values, int i) {
              const float2 both = __half22float2(reinterpret_cast<const __half2&>(pair));
              values[2 * i] = both.x;
              values[2 * i + 1] = both.y;
            });
      }
    }
    if (p.math == Math::bf16) {
      mainloop<Wgmma<bfloat16_t, bfloat16_t, float, kN, kA, kB>>(consumer, acc.values, issued);
    } else {
      mainloop<Wgmma<half_t, half_t, float, kN, kA, kB>>(consumer, acc.values, issued);
    }
  }
};

/// int8 and fp8, which must be contiguous along K.
struct ByteMath {
  static constexpr bool kScaled = true;

  template <class Acc, class Issued>
  static __device__ void run(const HopperParameters& p, PipelineConsumer& consumer, Acc& acc,
                             const Issued& issued) {
    using E4 = cute::float_e4m3_t;
    using E5 = cute::float_e5m2_t;
    if constexpr (Acc::kColumns <= kWidestPromoted) {
      if (p.math == Math::e4m3_e4m3) return fp8<E4, E4>(consumer, acc, issued);
      if (p.math == Math::e4m3_e5m2) return fp8<E4, E5>(consumer, acc, issued);
      if (p.math == Math::e5m2_e4m3) return fp8<E5, E4>(consumer, acc, issued);
      if (p.math == Math::e5m2_e5m2) return fp8<E5, E5>(consumer, acc, issued);
    }
    // An int32 result passes through the epilogue as the bits of a float.
    const bool exact = p.call.out.dtype == DType::int32;
    converting_mainloop<Wgmma<int8_t, int8_t, int32_t, Acc::kColumns>>(
        consumer, acc, issued, [exact](uint32_t bits, float* values, int i) {
          values[i] = exact ? __uint_as_float(bits) : static_cast<float>(static_cast<int32_t>(bits));
        });
  }

 private:
  template <class A, class B, class Acc, class Issued>
  static __device__ void fp8(PipelineConsumer& consumer, Acc& acc, const Issued& issued) {
    promoting_mainloop<Wgmma<A, B, float, Acc::kColumns>, false>(consumer, acc.values, issued);
  }
};

/// float32, which must be contiguous along K: as TF32, or as three products for full accuracy.
struct FloatMath {
  static constexpr bool kScaled = false;

  static __device__ bool has_halves(const HopperParameters& p) {
    return p.math == Math::split && p.verdict->route == FloatSplit::Route::halves;
  }

  template <class Acc, class Issued>
  static __device__ void run(const HopperParameters& p, PipelineConsumer& consumer, Acc& acc,
                             const Issued& issued) {
    using Mma = Wgmma<cute::tfloat32_t, cute::tfloat32_t, float, Acc::kColumns>;
    if constexpr (Acc::kColumns <= kWidestPromoted) {
      static_assert(Acc::kSlices == 1);
      if (consumer.k_tiles < p.k_tiles) {
        using Halves = Wgmma<cute::half_t, cute::half_t, float, Acc::kColumns>;
        return halves_mainloop<Halves>(consumer, acc.values[0], p.verdict->unscale, issued);
      }
      if (p.math == Math::split) return promoting_mainloop<Mma, true>(consumer, acc.values, issued);
    }
    mainloop<Mma>(consumer, acc.values, issued);
  }
};

}  // namespace opsmith::device
