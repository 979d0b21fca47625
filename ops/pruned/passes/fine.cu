// The GPU's side of a FinePass. Its warps never wait for one another: each has its own groups of units, whose
// terms are one stream, and its own place in shared memory to turn their sums.
#include <bit>

#include "../column_store.cuh"
#include "opsmith/device/launch.h"
#include "passes.h"

namespace opsmith::sparse {
namespace {

constexpr int kMostWarps = 32;
constexpr int kFewestWarps = 4;

struct FineJob {
  SlicesView slices;
  const TermPair* pairs;
  device::RowStore<4> store;
  int lane_bits;
  int splits;
};

/// A group's sums for a slab, as `vectors` runs of four rows for each unit. They are permuted, so that
/// neither writing by units nor reading by rows meets in the banks.
struct Staging {
  using Four = device::Vector<float, 4>;

  Four* data;
  int vectors;

  __device__ Four& at(int unit, int vector) const {
    return data[unit * vectors + ((vector ^ unit / 4) & (vectors - 1))];
  }

  __device__ void write_out(const GemmCall& call, const FineJob& job, int64_t top, int64_t left) const {
    const int unit = threadIdx.x % 8 * 4;
    const ColumnStore store(call, job.store, left + unit);
#pragma unroll 1
    for (int vector = threadIdx.x % 32 / 8; vector < vectors; vector += 4) {
      const Four square[] = {at(unit, vector), at(unit + 1, vector), at(unit + 2, vector),
                             at(unit + 3, vector)};
#pragma unroll
      for (int row = 0; row < 4; ++row)
        store(top + 4 * vector + row,
              {square[0].values[row], square[1].values[row], square[2].values[row], square[3].values[row]});
    }
  }
};

template <class T>
__global__ __launch_bounds__(32 * kMostWarps, 1) void multiply_entries(const __grid_constant__ GemmCall call,
                                                                       const __grid_constant__ FineJob job) {
  constexpr int kHeld = 16 / sizeof(T);  // rows of x, by each thread
  using Column = device::Vector<T, kHeld>;
  extern __shared__ __align__(128) char shared[];
  const int lanes = 1 << job.lane_bits;
  const auto k = static_cast<int>(call.k);
  Column* const columns = reinterpret_cast<Column*>(shared);
  const int64_t top = int64_t{blockIdx.x / job.splits} * lanes * kHeld;

  // The kernel before packs the terms. It has waited for whatever wrote x, so that may be read already.
#pragma unroll 4
  for (int i = threadIdx.x; i < k * lanes; i += blockDim.x) {
    const int part = i / k;
    const int at = i - part * k;
    Column column;
#pragma unroll
    for (int row = 0; row < kHeld; ++row)
      column.values[row] = *call.a.at<T>({}, min(top + part * kHeld + row, call.m - 1), at);
    columns[TermPair::vector_of(at, lanes) ^ part] = column;
  }
  device::await_previous_kernel();
  __syncthreads();

  const int warps = blockDim.x / 32;
  const int own = threadIdx.x & (lanes - 1);
  const int height = job.slices.height;
  const int vectors = lanes * kHeld / 4;
  const Staging staging{
      reinterpret_cast<Staging::Four*>(columns + k * lanes) + threadIdx.x / 32 * kGroupUnits * vectors,
      vectors};
  for (int group = threadIdx.x / 32 * job.splits + blockIdx.x % job.splits; group < job.slices.groups;
       group += warps * job.splits) {
    const int first = job.slices.offsets[group];
    const TermPair* next = job.pairs + int64_t{first} * height + (threadIdx.x % 32 >> job.lane_bits);
    TermPair ahead[kStepsAhead];
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i, next += height) ahead[i] = *next;
    float sums[kHeld] = {};
#pragma unroll 1
    for (int steps = job.slices.offsets[group + 1] - first; steps > 0; steps -= kStepsAhead) {
#pragma unroll
      for (int i = 0; i < kStepsAhead; ++i, next += height) {
        const uint32_t marked = ahead[i].terms[0].place;
#pragma unroll
        for (const auto& term : ahead[i].terms) {
          const Column column = columns[(term.place & TermPair::kVectorBits) ^ own];
#pragma unroll
          for (int row = 0; row < kHeld; ++row) sums[row] += term.value * device::widen(column, row);
        }
        if (steps > kStepsAhead) ahead[i] = *next;
        if (!(marked & TermPair::kLast)) continue;
#pragma unroll
        for (int row = 0; row < kHeld; row += 4) {
          staging.at(TermPair::unit_in(marked), (own * kHeld + row) / 4) = {sums[row], sums[row + 1],
                                                                            sums[row + 2], sums[row + 3]};
          sums[row] = sums[row + 1] = sums[row + 2] = sums[row + 3] = 0;
        }
      }
    }
    __syncwarp();
    staging.write_out(call, job, top, int64_t{group} * kGroupUnits);
    __syncwarp();
  }
}

auto kernel_for(DType dtype) {
  return dtype == DType::float32   ? multiply_entries<float>
         : dtype == DType::float16 ? multiply_entries<__half>
                                   : multiply_entries<__nv_bfloat16>;
}

int slab_rows(const Gemm& gemm, int lanes) { return lanes * 16 / size_of(gemm.a.dtype); }

int64_t shared_bytes(const Gemm& gemm, int lanes, int warps) {
  return gemm.k * lanes * 16 + int64_t{warps} * slab_rows(gemm, lanes) * kGroupUnits * 4;
}

}  // namespace

bool FineLaunch::fits(const Gpu& gpu, const Gemm& gemm, int lanes) {
  return shared_bytes(gemm, lanes, kFewestWarps) <= gpu.shared_memory_per_block;
}

void FineLaunch::allow(const Context& context, DType dtype) {
  device::allow_full_shared_memory(context, reinterpret_cast<const void*>(kernel_for(dtype)));
}

FineLaunch::FineLaunch(const Gpu& gpu, const Gemm& gemm, int lanes)
    : lanes(lanes), warps(kMostWarps), slabs(std::max<int64_t>(ceil_div(gemm.m, slab_rows(gemm, lanes)), 1)) {
  while (warps > kFewestWarps && shared_bytes(gemm, lanes, warps) > gpu.shared_memory_per_block) warps /= 2;
  const int64_t groups = std::max<int64_t>(ceil_div(gemm.n, kGroupUnits), 1);
  splits = static_cast<int>(std::clamp<int64_t>(gpu.multiprocessors / slabs, 1, groups));
}

void FineLaunch::run(const Context& context, const Gemm& gemm, const GemmCall& call, const SlicesView& slices,
                     const TermPair* pairs) const {
  const FineJob job{slices, pairs, device::RowStore<4>(gemm), std::countr_zero<unsigned>(lanes), splits};
  device::launch(context, {slabs * splits, 32 * warps, static_cast<int>(shared_bytes(gemm, lanes, warps))},
                 kernel_for(gemm.a.dtype), call, job);
}

}  // namespace opsmith::sparse
