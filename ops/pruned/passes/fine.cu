// The GPU's side of a FinePass.
#include <bit>

#include "opsmith/device/launch.h"
#include "opsmith/device/row_store.cuh"
#include "passes.h"

namespace opsmith::sparse {
namespace {

constexpr int kThreads = 512;

struct FineJob {
  SlicesView slices;
  const TermPair* pairs;
  device::RowStore<4> store;
  int lane_bits;
  int splits;
};

template <class T>
__global__ __launch_bounds__(kThreads, 2) void multiply_entries(const __grid_constant__ GemmCall call,
                                                                const __grid_constant__ FineJob job) {
  constexpr int kHeld = 16 / sizeof(T);  // rows of x, by each thread
  using Column = device::Vector<T, kHeld>;
  extern __shared__ __align__(128) char shared[];
  const int lanes = 1 << job.lane_bits;
  const int own = threadIdx.x & (lanes - 1);
  const int vectors = static_cast<int>(call.k) << job.lane_bits;
  Column* const columns = reinterpret_cast<Column*>(shared);
  auto* const staged = reinterpret_cast<float (*)[kStagedPitch]>(columns + vectors);
  const int64_t top = int64_t{blockIdx.x / job.splits} * lanes * kHeld;
  device::await_previous_kernel();

#pragma unroll 2
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    Column column;
#pragma unroll
    for (int row = 0; row < kHeld; ++row)
      column.values[row] = *call.a.at<T>({}, min(top + own * kHeld + row, call.m - 1), i >> job.lane_bits);
    columns[i] = column;
  }

  const int height = job.slices.height;
  for (int64_t group = blockIdx.x % job.splits; group < job.slices.groups; group += job.splits) {
    __syncthreads();
    for (int in_group = threadIdx.x >> job.lane_bits; in_group < kGroupUnits;
         in_group += kThreads >> job.lane_bits) {
      const int64_t line = group * kGroupUnits + in_group;
      const int32_t* offsets = job.slices.offsets + (line >> (5 - job.lane_bits));
      const TermPair* pair = job.pairs + int64_t{offsets[0]} * height + (in_group & (height - 1));
      float sums[kHeld] = {};
#pragma unroll 2
      for (int steps = offsets[1] - offsets[0]; steps > 0; --steps, pair += height) {
        const TermPair both = *pair;
#pragma unroll
        for (const auto& term : both.terms) {
          const Column column = columns[(term.column << job.lane_bits) + own];
#pragma unroll
          for (int row = 0; row < kHeld; ++row) sums[row] += term.value * device::widen(column, row);
        }
      }
      const int unit = job.slices.units[line];
#pragma unroll
      for (int row = 0; row < kHeld; ++row) staged[own * kHeld + row][unit] = sums[row];
    }
    __syncthreads();
    const int left = threadIdx.x % (kGroupUnits / 4) * 4;
#pragma unroll 1
    for (int row = threadIdx.x / (kGroupUnits / 4); row < lanes * kHeld;
         row += kThreads / (kGroupUnits / 4)) {
      job.store(call, {}, top + row, group * kGroupUnits + left,
                reinterpret_cast<const device::Vector<float, 4>&>(staged[row][left]));
    }
  }
}

auto kernel_for(DType dtype) {
  return dtype == DType::float32   ? multiply_entries<float>
         : dtype == DType::float16 ? multiply_entries<__half>
                                   : multiply_entries<__nv_bfloat16>;
}

int slab_rows(const Gemm& gemm, int lanes) { return lanes * 16 / size_of(gemm.a.dtype); }

}  // namespace

int64_t FineLaunch::shared_bytes(const Gemm& gemm, int lanes) {
  return gemm.k * lanes * 16 + int64_t{slab_rows(gemm, lanes)} * kStagedPitch * 4;
}

void FineLaunch::allow(const Context& context, DType dtype) {
  device::allow_full_shared_memory(context, reinterpret_cast<const void*>(kernel_for(dtype)));
}

FineLaunch::FineLaunch(const Gpu& gpu, const Gemm& gemm, int lanes)
    : lanes(lanes), slabs(std::max<int64_t>(ceil_div(gemm.m, slab_rows(gemm, lanes)), 1)) {
  const int resident = 2 * (shared_bytes(gemm, lanes) + 1024) <= gpu.shared_memory_per_block ? 2 : 1;
  const int64_t groups = std::max<int64_t>(ceil_div(gemm.n, kGroupUnits), 1);
  splits = static_cast<int>(std::clamp<int64_t>(resident * gpu.multiprocessors / slabs, 1, groups));
}

void FineLaunch::run(const Context& context, const Gemm& gemm, const GemmCall& call, const SlicesView& slices,
                     const TermPair* pairs) const {
  const FineJob job{slices, pairs, device::RowStore<4>(gemm), std::countr_zero<unsigned>(lanes), splits};
  device::launch(context, {slabs * splits, kThreads, static_cast<int>(shared_bytes(gemm, lanes))},
                 kernel_for(gemm.a.dtype), call, job);
}

}  // namespace opsmith::sparse
