#include "online_softmax.cuh"
#include "opsmith/cuda/launch.h"

namespace opsmith::attention {
namespace {

constexpr int kWarps = 4;

OPSMITH_HOST_DEVICE int64_t rows_of(const Attention& call) {
  return call.batches * call.heads * call.queries;
}
int64_t sums_bytes(const Attention& call, int splits) { return rows_of(call) * splits * call.value_dim * 4; }

/// A warp merges 128 features of one row, in a fixed order.
template <class T>
__global__ __launch_bounds__(32 * kWarps) void merge_splits(const __grid_constant__ Tiled job,
                                                            const Partials partials) {
  const Attention& call = job.call;
  const int splits = job.schedule.splits, lane = threadIdx.x % 32, parts = call.value_dim > 128 ? 2 : 1;
  const int task = blockIdx.x * kWarps + threadIdx.x / 32, row = task / parts,
            column = task % parts * 128 + 4 * lane;
  const int query = row % call.queries, head = row / call.queries % static_cast<int>(call.heads);
  const int batch = row / call.queries / static_cast<int>(call.heads);
  device::pdl_wait();
  if (row >= rows_of(call)) return;

  const RowState* states = partials.states + int64_t{row} * splits;
  const float* sums =
      partials.sums + int64_t{row} * splits * call.value_dim + (column < call.value_dim ? column : 0);
  RowState whole{-INFINITY, 0};
  for (int split = lane; split < splits; split += 32) whole.max = fmaxf(whole.max, states[split].max);
  for (int distance = 1; distance < 32; distance *= 2)
    whole.max = fmaxf(whole.max, __shfl_xor_sync(~0U, whole.max, distance));
  const float base = whole.max == -INFINITY ? 0 : whole.max;
  float4 total{};
  bool sees_key = false;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const RowState own = states[split];
    const float4 part = *reinterpret_cast<const float4*>(sums + split * call.value_dim);
    const float weight = device::fast_exp2((own.max - base) * job.exponent_scale * kLog2E);
    sees_key |= !(own.sum < 0);
    whole.sum += weight * own.sum;
    total = {total.x + weight * part.x, total.y + weight * part.y, total.z + weight * part.z,
             total.w + weight * part.w};
  }
  if (!sees_key) whole.sum = -1;
  if (column == 0) store_lse<T>(job, batch, head, query, whole);
  const float factor = 1 / whole.sum;
  const uint2 bits{device::pack<T>(total.x * factor, total.y * factor),
                   device::pack<T>(total.z * factor, total.w * factor)};
  if (column < call.value_dim)
    *reinterpret_cast<uint2*>(call.out.row<T>(batch, head, query) + column) = sees_key ? bits : uint2{};
}

}  // namespace

std::vector<int> Splits::choices(const Attention& call, const Work& unsplit, int at_once) {
  std::vector<int> found{1};
  for (const double waves : {0.25, 0.5, 1.0, 2.0, 3.0, 4.0}) {
    const auto splits = static_cast<int>(std::min(waves * at_once / unsplit.items, unsplit.most_steps));
    if (splits > found.back() && sums_bytes(call, splits) <= (24 << 20)) found.push_back(splits);
  }
  return found;
}

double Splits::merge_seconds(const Attention& call, int splits) {
  return splits == 1 ? 0 : 2e-6 + splits * 0.04e-6 + static_cast<double>(sums_bytes(call, splits)) / 1e12;
}

Splits::Splits(const Attention& call, int splits, Planner& planner) {
  require(splits >= 1 && splits <= 4096 && (splits == 1 || sums_bytes(call, splits) <= (64 << 20)),
          "splits is ", splits, ", which is out of range");
  if (splits == 1) return;
  states_ = planner.reserve(rows_of(call) * splits * int64_t{sizeof(RowState)});
  sums_ = planner.reserve(sums_bytes(call, splits));
}

Partials Splits::partials(const Context& context) const {
  return {context.scratch<RowState>(states_), context.scratch<float>(sums_)};
}

void Splits::merge(const Context& context, const Tiled& job) const {
  if (job.schedule.splits == 1) return;
  const int64_t tasks = rows_of(job.call) * ceil_div(job.call.value_dim, 128);
  device::launch(context, {ceil_div(tasks, kWarps), 32 * kWarps},
                 visit_half(job.call.dtype, []<class T>(T) { return merge_splits<T>; }), job,
                 partials(context));
}

}  // namespace opsmith::attention
