// Hopper's warpgroup matrix instruction (WGMMA), and the shared-memory layouts of its operands.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include "opsmith/device/accumulators.cuh"
#include "opsmith/device/pipeline.cuh"

namespace opsmith::device {

using Major = cute::GMMA::Major;

/// An operand's layout in a pipeline stage. A row is 128 bytes whatever the dtype, so the layouts of a 16-bit
/// type serve them all. For narrow sparse blocks, a K-major row may be 64 bytes.
template <Major kMajor, int kRowBytes = kSwizzleBytes>
struct StageLayout {
  static_assert(kRowBytes == kSwizzleBytes || (kRowBytes == 64 && kMajor == Major::K));
  using Unit = cute::half_t;
  static constexpr int kSteps = kRowBytes / 32;  ///< instructions along K in a stage
  /// The size of 64 rows, which is also one 64-wide box of an MN-major tile.
  static constexpr int kSliceBytes = 64 * kRowBytes;

  static __device__ constexpr auto layout() {
    using namespace cute;
    if constexpr (kRowBytes == 64) {
      return tile_to_shape(GMMA::Layout_K_SW64_Atom<Unit>{}, Shape<_256, _32>{});
    } else if constexpr (kMajor == Major::K) {
      return tile_to_shape(GMMA::Layout_K_SW128_Atom<Unit>{}, Shape<_256, _64>{});
    } else {
      return tile_to_shape(GMMA::Layout_MN_SW128_Atom<Unit>{}, Shape<_256, _64>{}, Step<_2, _1>{});
    }
  }

  static __device__ uint64_t descriptor(const char* tile) {
    using namespace cute;
    const auto stage = make_tensor(make_smem_ptr(reinterpret_cast<const Unit*>(tile)), layout());
    return GMMA::make_gmma_desc<kMajor>(local_tile(stage, Shape<_256, _16>{}, make_coord(_0{}, _0{})));
  }

  /// The increment of a descriptor, whose address is in units of 16 bytes.
  static __device__ constexpr uint32_t offset(int slice, int step) {
    return (slice * kSliceBytes + step * (kMajor == Major::K ? 32 : 16 * kSwizzleBytes)) / 16;
  }
};

/// The WGMMA instruction for a 64 × kColumns slice.
template <class A, class B, class Acc, int kColumns, Major kMajorA = Major::K, Major kMajorB = Major::K,
          int kRowBytes = kSwizzleBytes>
struct Wgmma {
  using LayoutA = StageLayout<kMajorA, kRowBytes>;
  using LayoutB = StageLayout<kMajorB, kRowBytes>;
  using Atom =
      decltype(cute::GMMA::ss_op_selector<A, B, Acc, cute::Shape<cute::_64, cute::Int<kColumns>, cute::_128>,
                                          kMajorA, kMajorB>());
  using Registers = typename Atom::CRegisters;
  static constexpr int kRegisters = std::extent_v<Registers>;

  __device__ explicit Wgmma(const PipelineConsumer& consumer)
      : a_(LayoutA::descriptor(consumer.a)),
        b_(LayoutB::descriptor(consumer.b)),
        stage_step_(consumer.stage_bytes / 16) {}

  /// Issues acc (+)= A·B over the K of one stage, or over some of its steps.
  template <int kFirst = 0, int kEnd = LayoutA::kSteps>
  __device__ void gemm(Registers& acc, int slice, int a_stage, int b_stage, bool accumulate) const {
#pragma unroll
    for (int step = kFirst; step < kEnd; ++step) {
      issue(moved(a_, a_stage * stage_step_ + LayoutA::offset(slice, step)),
            moved(b_, b_stage * stage_step_ + LayoutB::offset(0, step)), acc,
            static_cast<cute::GMMA::ScaleOut>(accumulate || step > kFirst),
            cute::make_int_sequence<kRegisters>{});
    }
  }

  /// Keeps the compiler from moving ordinary uses of the registers across an asynchronous instruction.
  static __device__ void fence(Registers& acc) {
#pragma unroll
    for (auto& sum : acc) cute::warpgroup_fence_operand(sum);
  }

 private:
  static __device__ uint64_t moved(uint64_t descriptor, uint32_t units) {
    return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + units);
  }
  template <int... kIndex>
  static __device__ void issue(uint64_t a, uint64_t b, Registers& acc, cute::GMMA::ScaleOut keep,
                               cute::int_sequence<kIndex...> /*indices*/) {
    Atom::fma(a, b, acc[kIndex]..., keep);
  }

  uint64_t a_;
  uint64_t b_;
  int stage_step_;
};

}  // namespace opsmith::device
