// Products on Hopper whose epilogue writes 8-bit codes, with a scale for each 128 columns of a row.
#include "../../common/encoder.h"
#include "../hopper/scaled.cuh"

namespace opsmith::grouped {
namespace {

template <class Base>
struct Encoding : Base {
  using Base::Base;
  using Acc = typename Base::Acc;
  static constexpr int kCount = kScaleBlock / 2;  ///< of a thread's values in a block

  struct Epilogue {
    const Encoding& gemm;
    int warp;
    int first_row = 0;
    int first_column = 0;

    __device__ Epilogue& begin(const Work& work) {
      first_row = work.m * gemm.p.tile_m + gemm.warpgroup_row(warp) + warp % 4 * 16;
      first_column = work.n * gemm.tile_n();
      return *this;
    }

    __device__ void finish(Acc& acc) const {
      const GemmCall& call = gemm.p.call;
      if (first_row >= call.m) return;
      // The second block takes the place of the first, so that one copy of the code serves both.
      float* values = acc.values[0];
#pragma unroll 1
      for (int column = first_column; column < min(first_column + gemm.tile_n(), static_cast<int>(call.n));
           column += kScaleBlock) {
        const device::Fragment<kScaleBlock> block{values,
                                                  {},
                                                  first_row,
                                                  column,
                                                  static_cast<int>(call.m),
                                                  static_cast<int>(call.n),
                                                  static_cast<int>(threadIdx.x % 32)};
        if (call.addend.data) add_bias(block);
        device::activate_registers<kCount>(call.activation, values);
        if (call.gated) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) values[i] *= values[kCount + i];
        }
        encode(block);
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = values[kCount + i];
      }
    }

    __device__ void add_bias(const device::Fragment<kScaleBlock>& block) const {
      const MatrixView& bias = gemm.p.call.addend;
      device::BroadcastVector<kScaleBlock> vector;
      vector.load_columns(bias, block);
#pragma unroll
      for (int first = 0; first < kScaleBlock; first += 64) {
        const device::Fragment<64> half{.values = block.values + first / 2, .lane = block.lane};
        vector.combine_columns(bias.dtype, first, half, [](float value, float x) { return value + x; });
      }
    }

    __device__ void encode(const device::Fragment<kScaleBlock>& block) const {
      const GemmCall& call = gemm.p.call;
      char* buffer = gemm.stage(gemm.p.stages) + warp * device::kBufferBytes;
      const int own_row = block.lane / 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int group, int e) { return block.values[4 * group + 2 * half + e]; };
        Range range;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) {
          if (block.first_column + i / 2 * 8 < block.columns)
            range.add({value(i / 2, i % 2), value(i / 2, i % 2)});
        }
        for (const int distance : {1, 2})
          range.add({__shfl_xor_sync(~0U, range.low, distance), __shfl_xor_sync(~0U, range.high, distance)});
        const auto stage = [&](Format format) {
          const Encoder encoder(format, true, range);
#pragma unroll
          for (int group = 0; group < kScaleBlock / 8; ++group) {
            char* chunk = buffer + (own_row + 8 * half) * kScaleBlock + (group / 2 ^ own_row) * 16;
            reinterpret_cast<uint16_t*>(chunk)[group % 2 * 4 + block.lane % 4] =
                encoder.pair(value(group, 0), value(group, 1));
          }
          return encoder.scale;
        };
        const float scale = call.out.dtype == DType::int8 ? stage(Format::int8) : stage(Format::e4m3);
        if (block.lane % 4 == 0 && block.row(half) < block.rows)
          gemm.g.out_scales[block.row(half) * ceil_div(call.n, kScaleBlock) +
                            block.first_column / kScaleBlock] = scale;
      }
      __syncwarp();
      const int column = block.first_column + block.lane % 8 * 16;
#pragma unroll
      for (int row = block.lane / 8; row < 16; row += 4) {
        const uint4 codes =
            *reinterpret_cast<uint4*>(buffer + row * kScaleBlock + (block.lane % 8 ^ row % 8) * 16);
        if (block.first_row + row < block.rows && column < block.columns)
          *reinterpret_cast<uint4*>(call.out.at<char>({}, block.first_row + row, column)) = codes;
      }
      __syncwarp();
    }

    __device__ void drain() const {}
  };
};

const CompiledShape kOfHalves[] = {shape_of<Encoding<HopperGrouped<KMajorHalfMath, 1, 256>>>()};
const CompiledShape kOfFp8[] = {shape_of<Encoding<HopperScaled<1, 256>>>()};

template <void (*require_operands)(const Grouped&)>
void require_suited(const Grouped& grouped) {
  require_operands(grouped);
  require(grouped.out.dtype != DType::float8_e5m2, "it doesn't write float8_e5m2");
  require(grouped.n % 16 == 0 && has_aligned_rows(grouped.out),
          "the result's rows aren't whole, aligned vectors");
}

const KernelOf<HopperPlanOf<kOfHalves, require_suited<require_halves>>> of_halves(
    {.name = "cute.hopper", .operators = "_quantizing_matmul"});
const KernelOf<HopperPlanOf<kOfFp8, require_suited<require_fp8>>> of_fp8({.name = "cute.hopper_scaled",
                                                                          .operators = "_quantizing_matmul"});

}  // namespace
}  // namespace opsmith::grouped
