#include <numeric>

#include "opsmith/cuda/launch.h"
#include "passes.h"

namespace opsmith::moe {
namespace {

constexpr int kMostWarps = 16;
constexpr int kLeastChunk = 1024;
constexpr int kMostChunks = 64;
constexpr int kSharedInts = 12000;

struct Job {
  const void* ids;
  bool are_wide;
  int64_t token_stride, choice_stride;
  int experts, slots, top, chunk;
  int32_t* counts;  ///< [chunk][bucket]
  Routing routing;

  OPSMITH_HOST_DEVICE int buckets() const { return experts + 1; }
  OPSMITH_HOST_DEVICE int bucket_of(int slot) const {
    const int64_t at = slot / top * token_stride + slot % top * choice_stride;
    const int64_t id = are_wide ? static_cast<const int64_t*>(ids)[at] : static_cast<const int32_t*>(ids)[at];
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }
  OPSMITH_HOST_DEVICE void place(int slot, int bucket, int row) const {
    routing.tokens[row] = slot / top;
    routing.rows[slot] = bucket < experts ? row : -1;
  }
};

/// Turns the sizes of the buckets into their starts. One warp calls it.
__device__ void scan_sizes(const Job& job, int* sizes) {
  const int lane = threadIdx.x % 32;
  for (int first = 0, before = 0; first < job.buckets(); first += 32) {
    const int bucket = first + lane;
    const int size = bucket < job.buckets() ? sizes[bucket] : 0;
    int end = size;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0U, end, distance);
      if (lane >= distance) end += earlier;
    }
    end += before;
    if (bucket < job.buckets()) sizes[bucket] = end - size;
    if (bucket < job.experts && blockIdx.x == 0) job.routing.ends[bucket] = end;
    before = __shfl_sync(~0U, end, 31);
  }
}

/// Each warp counts its own run of slots, and later places them in order. With several CTAs, a first launch
/// only counts.
__global__ __launch_bounds__(32 * kMostWarps) void sort_slots(const __grid_constant__ Job job,
                                                              bool only_counts) {
  extern __shared__ int shared[];
  const int warps = blockDim.x / 32;
  const int lane = threadIdx.x % 32;
  int* starts = shared + warps * job.buckets();
  int* own = shared + threadIdx.x / 32 * job.buckets();
  const int length = (job.chunk + warps - 1) / warps;
  const int begin = blockIdx.x * job.chunk + threadIdx.x / 32 * length;
  const int end = min(min(begin + length, static_cast<int>(blockIdx.x + 1) * job.chunk), job.slots);
  for (int bucket = lane; bucket < job.buckets(); bucket += 32) own[bucket] = 0;
  __syncwarp();
  device::pdl_wait();
#pragma unroll 2
  for (int slot = begin + lane; slot < end; slot += 32) atomicAdd(own + job.bucket_of(slot), 1);
  __syncthreads();

  for (int bucket = threadIdx.x; bucket < job.buckets(); bucket += blockDim.x) {
    int before = 0;
    int elsewhere = 0;
    if (!only_counts) {
#pragma unroll 8
      for (int chunk = 0; chunk < gridDim.x; ++chunk) {
        const int count = chunk == blockIdx.x ? 0 : job.counts[chunk * job.buckets() + bucket];
        before += chunk < blockIdx.x ? count : 0;
        elsewhere += count;
      }
    }
    int here = 0;
    for (int warp = 0; warp < warps; ++warp) {
      const int count = shared[warp * job.buckets() + bucket];
      shared[warp * job.buckets() + bucket] = before + here;
      here += count;
    }
    starts[bucket] = here + elsewhere;
    if (only_counts) job.counts[blockIdx.x * job.buckets() + bucket] = here;
  }
  if (only_counts) return;
  __syncthreads();
  if (threadIdx.x < 32) scan_sizes(job, starts);
  __syncthreads();

  for (int slot = begin + lane; slot - lane < end; slot += 32) {
    const int bucket = slot < end ? job.bucket_of(slot) : -1;
    const uint32_t alike = __match_any_sync(~0U, bucket);
    const int rank = __popc(alike & ((1U << lane) - 1));
    if (bucket >= 0) job.place(slot, bucket, starts[bucket] + own[bucket] + rank);
    __syncwarp();
    if (bucket >= 0 && rank == 0) own[bucket] += __popc(alike);
    __syncwarp();
  }
}

void sort_on_host(const Job& job) {
  std::fill_n(job.counts, job.buckets(), 0);
  for (int slot = 0; slot < job.slots; ++slot) ++job.counts[job.bucket_of(slot)];
  std::inclusive_scan(job.counts, job.counts + job.buckets(), job.counts);
  std::copy_n(job.counts, job.experts, job.routing.ends);
  for (int slot = job.slots - 1; slot >= 0; --slot)
    job.place(slot, job.bucket_of(slot), --job.counts[job.bucket_of(slot)]);
}

}  // namespace

SortPass::SortPass(const Sizes& sizes, Planner& planner)
    : experts_(static_cast<int>(sizes.experts)),
      slots_(static_cast<int>(sizes.slots())),
      top_(static_cast<int>(sizes.top)),
      chunk_(static_cast<int>(slots_ <= 2 * kLeastChunk
                                  ? std::max(slots_, 1)
                                  : std::max<int64_t>(kLeastChunk, ceil_div(slots_, kMostChunks)))),
      ends_(planner.reserve(4 * sizes.experts)),
      tokens_(planner.reserve(4 * sizes.slots())),
      rows_(planner.reserve(4 * sizes.slots())),
      counts_(planner.reserve(4 * (sizes.experts + 1) * std::max<int64_t>(ceil_div(slots_, chunk_), 1))) {}

Routing SortPass::run(const Context& context, const TensorView& ids) const {
  const auto at = [&](Scratch part) { return context.scratch<int32_t>(part); };
  const Job job{ids.data,       ids.dtype == DType::int64,
                ids.strides[0], ids.strides[1],
                experts_,       slots_,
                top_,           chunk_,
                at(counts_),    {at(ends_), at(tokens_), at(rows_)}};
  if (!context.device.is_cuda()) {
    sort_on_host(job);
    return job.routing;
  }
  const int warps = std::clamp(kSharedInts / job.buckets() - 1, 1, kMostWarps);
  const device::Grid grid{std::max<int64_t>(ceil_div(slots_, chunk_), 1), 32 * warps,
                          4 * (warps + 1) * job.buckets()};
  if (grid.blocks > 1) device::launch(context, grid, sort_slots, job, true);
  device::launch(context, grid, sort_slots, job, false);
  return job.routing;
}

}  // namespace opsmith::moe
