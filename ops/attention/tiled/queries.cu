#include "opsmith/cuda/launch.h"
#include "queries.h"

namespace opsmith::attention {
namespace {

constexpr int kLanes = 8;  // for each query
constexpr int kThreads = kLanes * QueryTerms::kQueries;

struct Job {
  Attention call;
  Gradients grad;
  QueryTerms* terms;
  float* sums;
  int* counter;
};

template <class T, int kDim>
__global__ __launch_bounds__(kThreads) void gather_queries(const __grid_constant__ Job job) {
  const Attention& call = job.call;
  const int blocks = QueryPass::padded(call) / QueryTerms::kQueries, heads = static_cast<int>(call.heads);
  // The main kernel begins with the first heads, so those come last and stay in L2.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int batch = block / blocks / heads, head = block / blocks % heads;
  const int row = threadIdx.x / kLanes, query = block % blocks * QueryTerms::kQueries + row;
  const bool exists = query < call.queries;
  device::pdl_wait();

  uint4 outs[kDim / 64] = {}, grads[kDim / 64] = {};
#pragma unroll
  for (int i = 0; i < kDim / 64; ++i) {
    const int chunk = kLanes * i + threadIdx.x % kLanes;
    if (!exists || 8 * chunk >= call.value_dim) continue;
    outs[i] = reinterpret_cast<const uint4*>(call.out.row<T>(batch, head, query))[chunk];
    grads[i] = reinterpret_cast<const uint4*>(job.grad.out.row<T>(batch, head, query))[chunk];
  }
  float largest = -INFINITY, rest = 0, mean = 0;
  if (exists && threadIdx.x % kLanes == 0) {
    const float* lse = call.lse.row<float>(batch, head, query);
    largest = lse[0], rest = lse[call.lse.column_stride];
    if (job.grad.lse.data) mean = -*job.grad.lse.row<float>(batch, head, query);
  }
  if (job.sums) {
    float4* sums = reinterpret_cast<float4*>(job.sums + int64_t{block} * QueryTerms::kQueries * kDim);
#pragma unroll
    for (int i = 0; i < kDim / 4 / kLanes; ++i) sums[i * kThreads + threadIdx.x] = {};
  }
  if (job.counter && block == 0 && threadIdx.x == 0) *job.counter = 0;
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i)
    mean += static_cast<float>(reinterpret_cast<const T*>(outs)[i]) *
            static_cast<float>(reinterpret_cast<const T*>(grads)[i]);
  for (int distance = 1; distance < kLanes; distance *= 2) mean += __shfl_xor_sync(~0U, mean, distance);
  if (threadIdx.x % kLanes > 0) return;
  QueryTerms& terms = job.terms[block];
  terms.lse[row / 2].largest[row % 2] = largest == -INFINITY ? INFINITY : largest;
  terms.lse[row / 2].rest[row % 2] = rest * static_cast<float>(M_LOG2E);
  terms.mean[row] = largest == -INFINITY ? 0 : mean;
}

int64_t blocks_of(const Attention& call) {
  return call.batches * call.heads * QueryPass::padded(call) / QueryTerms::kQueries;
}

}  // namespace

QueryPass::QueryPass(const Attention& call, Planner& planner)
    : terms_(planner.reserve(blocks_of(call) * int64_t{sizeof(QueryTerms)})) {}

const QueryTerms* QueryPass::run(const Context& context, const Attention& call, const Gradients& grad,
                                 float* sums, int* counter) const {
  const Job job{call, grad, context.scratch<QueryTerms>(terms_), sums, counter};
  visit_tiled(call, [&]<class T, int kDim>() {
    device::launch(context, {blocks_of(call), kThreads}, gather_queries<T, kDim>, job);
  });
  return job.terms;
}

}  // namespace opsmith::attention
