// fp8 with scales, on the grouped Hopper GEMM. A stage is one block of terms, whose product is promoted to
// float32 anyway, so its scales are folded into that FMA.
#pragma once

#include "shell.cuh"

namespace opsmith::grouped {

struct ScaledMath {
  static constexpr bool kScaled = true;
};

template <int kSlices, int kColumns>
struct HopperScaled : HopperGrouped<ScaledMath, kSlices, kColumns> {
  using Base = HopperGrouped<ScaledMath, kSlices, kColumns>;
  using Base::Base;
  using Acc = typename Base::Acc;
  static constexpr int kCtasOnSm = kColumns <= 32 ? 2 : 1;
  static constexpr device::Roles kRoles{.producer_registers = kCtasOnSm > 1 ? 48 : 40,
                                        .consumer_registers = kCtasOnSm > 1 ? 96 : 232,
                                        .loader_warps = 4,
                                        .loader_calls_pdl_wait = true};
  /// The columns that are multiplied at once, and that share a scale.
  static constexpr int kWidth = kColumns < kScaleBlock ? kColumns : kScaleBlock;
  static constexpr int kBlocks = kColumns / kWidth;
  /// A narrow tile would spend most of its time waiting for each stage's few instructions.
  static constexpr int kStagesAtOnce = kColumns <= 64 ? 2 : 1;

  __device__ float* slot(int index) const {
    return reinterpret_cast<float*>(this->shared + this->g.scale_slots) + index * slot_floats(this->p.tile_m);
  }

  /// Every consumer thread reads scales, so each arrives on its own CTA's empty barrier. One thread of each
  /// warp also arrives on the other CTA's.
  __device__ void initialize() const {
    this->initialize_for((this->p.pingpong ? 4 : 8) * (31 + this->cluster_size()), 1 + 64);
  }

  /// One thread of warps 0 and 2 loads the operands. Warps 1 and 3 copy the scales, whatever their strides.
  struct Loader {
    const HopperScaled& gemm;
    int warp;
    const device::HopperParameters& p = gemm.p;
    typename Base::Loader operands{gemm, warp};
    int slot = 0;

    __device__ bool idle() const { return warp % 2 == 0 && !cute::elect_one_sync(); }

    __device__ void load(const Work& work) {
      if (warp % 2 == 0) return operands.load(work);
      device::pdl_wait();
      const int slots = slot_count(p.stages);
#pragma unroll 1
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, operands.state.advance(p.stages)) {
        gemm.pipeline().producer_acquire(operands.state);
        const int ahead = threadIdx.x % kScalesAtOnce;
        if (k_tile % kScalesAtOnce == 0 && k_tile + ahead < p.k_tiles)
          copy_scales(work, k_tile + ahead, gemm.slot(slot + ahead - (slot + ahead < slots ? 0 : slots)));
        gemm.pipeline().producer_commit_cp_async(operands.state);
        if (++slot == slots) slot = 0;
      }
    }

    __device__ void copy_scales(const Work& work, int k_tile, float* to) const {
      constexpr int kRowsAtOnce = 64 / kScalesAtOnce;
      const GroupParameters& g = gemm.g;
      const int own = warp / 2 * kRowsAtOnce / 2 + threadIdx.x % 32 / kScalesAtOnce;
      const int left = gemm.rows_left(work);
      if (own < kBlocks && !g.scales_by_column) {
        const int column = min(work.n * kColumns + own * kWidth, static_cast<int>(p.call.n) - 1);
        copy(to + p.tile_m + own, g.scale_b.at(work.group, column, k_tile));
      }
      const float* from = g.scale_a.at(0, work.end - left + own, k_tile);
#pragma unroll 2
      for (int row = own; row < min(left, p.tile_m);
           row += kRowsAtOnce, from += kRowsAtOnce * g.scale_a.stride)
        copy(to + row, from);
    }

    static __device__ void copy(float* to, const float* from) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
                   "l"(from));
    }

    __device__ void drain() { warp % 2 == 0 ? operands.drain() : device::cp_async_wait<0>(); }
  };

  struct Mainloop {
    const HopperScaled& gemm;
    int warp;
    const device::HopperParameters& p = gemm.p;
    device::PipelineConsumer consumer = typename Base::Dense::Mainloop{gemm, warp}.consumer;
    int slot = 0;

    __device__ void run(const Work& work, Acc& acc) {
      using cutlass::arch::NamedBarrier;
      acc = {};
      if (p.pingpong && !work.is_first) {
        consumer.state.skip(p.k_tiles, p.stages);
        slot = (slot + p.k_tiles) % slot_count(p.stages);
        NamedBarrier::sync(device::kConsumerThreads, warp / 4);
      }
      if (gemm.sits_out(work, warp)) {
#pragma unroll 1
        for (int left = p.k_tiles; left > 0; --left) release(consumer.wait());
      } else if (p.math == device::Math::e4m3_e4m3) {
        multiply<cute::float_e4m3_t>(acc);
      } else {
        multiply<cute::float_e5m2_t>(acc);
      }
      if (p.pingpong && work.has_next) NamedBarrier::arrive(device::kConsumerThreads, 1 - warp / 4);
      if (gemm.g.scales_by_column) scale_columns(work, acc);
    }

    template <class A>
    __device__ void multiply(Acc& acc) {
      using Mma = device::Wgmma<A, cute::float_e4m3_t, float, kWidth>;
      typename Mma::Registers partials[kStagesAtOnce] = {};
      int left = p.k_tiles;
      if (left % kStagesAtOnce != 0) take_stages<Mma, 1>(acc, partials);
#pragma unroll 1
      for (; left >= kStagesAtOnce; left -= kStagesAtOnce) take_stages<Mma, kStagesAtOnce>(acc, partials);
    }

    template <class Mma, int kStages>
    __device__ void take_stages(Acc& acc, typename Mma::Registers* partials) {
      const int own_row = gemm.warpgroup_row(warp) + warp % 4 * 16 + threadIdx.x % 32 / 4;
      int stages[kStages];
#pragma unroll
      for (int& stage : stages) stage = consumer.wait();
#pragma unroll
      for (int piece = 0; piece < kSlices * kBlocks; ++piece) {
        const int slice = piece / kBlocks;
        const int block = piece % kBlocks;
        device::PipelineConsumer columns = consumer;
        columns.b += block * kWidth * device::kSwizzleBytes;
#pragma unroll
        for (int i = 0; i < kStages; ++i) Mma::fence(partials[i]);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kStages; ++i) Mma(columns).gemm(partials[i], slice, stages[i], stages[i], false);
        cute::warpgroup_commit_batch();
        float by_half[kStages][2];
#pragma unroll
        for (int i = 0; i < kStages; ++i) {
          const float* scales = gemm.slot(i > 0 && slot + i == slot_count(p.stages) ? 0 : slot + i);
          const float of_b = gemm.g.scales_by_column ? 1 : scales[p.tile_m + block];
          by_half[i][0] = scales[own_row + 64 * slice] * of_b;
          by_half[i][1] = scales[own_row + 64 * slice + 8] * of_b;
        }
        cute::warpgroup_wait<0>();
        float* sums = acc.values[slice] + block * kWidth / 2;
#pragma unroll
        for (int i = 0; i < kStages; ++i) {
          Mma::fence(partials[i]);
          if (piece == kSlices * kBlocks - 1) release(stages[i]);
#pragma unroll
          for (int j = 0; j < Mma::kRegisters; ++j)
            sums[j] = fmaf(by_half[i][j / 2 % 2], partials[i][j], sums[j]);
        }
      }
    }

    __device__ void release(int stage) {
      auto& empty = consumer.pipeline.empty[stage];
      empty.arrive();
      if (gemm.cluster_size() > 1) empty.arrive(blockIdx.x % 2 ^ 1, threadIdx.x % 32 == 0);
      if (++slot == slot_count(p.stages)) slot = 0;
    }

    __device__ void scale_columns(const Work& work, Acc& acc) const {
      const device::Fragment<kColumns> tile{.batch = {0, work.group},
                                            .first_column = work.n * kColumns,
                                            .columns = static_cast<int>(p.call.n),
                                            .lane = static_cast<int>(threadIdx.x % 32)};
      const Scale& scale = gemm.g.scale_b;
      device::BroadcastVector<kColumns> factors;
      factors.load_columns(
          {const_cast<float*>(scale.data), DType::float32, 0, scale.stride, {0, scale.group_stride}}, tile);
#pragma unroll
      for (int subtile = 0; subtile < Acc::kSubtiles; ++subtile) {
        const device::Fragment<Acc::kSubtileColumns> part{.values = acc.subtile(subtile), .lane = tile.lane};
        factors.combine_columns(DType::float32, subtile % Acc::kSubtilesN * Acc::kSubtileColumns, part,
                                [](float value, float factor) { return value * factor; });
      }
    }
  };

  /// This epilogue delays its set-up until after the mainloop, which has no registers to spare.
  struct Epilogue : Base::Epilogue {
    __device__ Epilogue(const HopperScaled& gemm, int warp) : Base::Epilogue{gemm, warp} {}

    struct Later {
      typename Base::Epilogue& epilogue;
      const Work& work;
      __device__ void finish(Acc& acc) const { epilogue.begin(work).finish(acc); }
    };
    __device__ Later begin(const Work& work) { return {*this, work}; }
  };
};

inline void require_fp8(const Grouped& grouped) {
  require(is_fp8(grouped.a.dtype) && grouped.b.dtype == DType::float8_e4m3fn, "a has dtype ", grouped.a.dtype,
          " and b has dtype ", grouped.b.dtype, ", but it takes fp8 by float8_e4m3fn");
  const ScaleLayout& of_b = grouped.scale_b;
  require(!of_b.by_terms || of_b.width > 1 || of_b.stride == 0,
          "scale_b has a value for each column of each block");
  require(!grouped.bias || grouped.bias.row_stride == 0, "the bias differs from row to row");
  require(grouped.slices() == 1 || grouped.in_blocks(),
          "it would take a launch for each matrix of the batch");
}

}  // namespace opsmith::grouped
