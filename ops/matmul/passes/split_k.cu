#include "opsmith/cuda/launch.h"
#include "opsmith/cuda/row_store.cuh"
#include "split_k.h"

namespace opsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;  // the partials' rows are padded to this
using RunStore = device::RowStore<kRun>;

/// Gives each thread one item of a batch of matrices. A block takes 2^`width_bits` items of each of its rows.
class ThreadMap {
 public:
  struct Coordinate {
    int64_t batch, row, item;
  };

  ThreadMap(int64_t rows, int64_t items) {
    while ((1 << width_bits_) < kThreads && (1 << width_bits_) < items) ++width_bits_;
    across_ = static_cast<uint32_t>(ceil_div(items, 1 << width_bits_));
    down_ = static_cast<uint32_t>(ceil_div(rows, kThreads >> width_bits_));
  }

  device::Grid grid(int64_t batches) const { return {batches * across_ * down_, kThreads}; }

  /// It may lie past the matrix's edges.
  __device__ Coordinate mine() const {
    return {blockIdx.x / across_ / down_,
            int64_t{blockIdx.x / across_ % down_} * (kThreads >> width_bits_) + (threadIdx.x >> width_bits_),
            (int64_t{blockIdx.x % across_} << width_bits_) + (threadIdx.x & ((1 << width_bits_) - 1))};
  }

 private:
  int width_bits_ = 0;
  uint32_t across_, down_;
};

/// Each thread reduces one element, since a product that uses split-K has few.
template <class A>
__global__ __launch_bounds__(kThreads) void split_k_reduce(const __grid_constant__ GemmCall call,
                                                           const MatrixView partials, int splits,
                                                           ThreadMap threads) {
  const auto [batch, row, column] = threads.mine();
  const A* part = partials.at<A>({0, batch}, row, column);
  device::pdl_wait();
  if (row >= call.m || column >= call.n) return;
  A sum{};
#pragma unroll 16
  for (int split = 0; split < splits; ++split) sum = sum + part[split * partials.batch_strides.outer];
  call.finish(call.batch(batch), row, column, sum);
}

__global__ __launch_bounds__(kThreads) void epilogue_vectors(const __grid_constant__ GemmCall call,
                                                             const MatrixView partials, const RunStore store,
                                                             ThreadMap threads) {
  const auto [batch, row, run] = threads.mine();
  const int64_t column = run * kRun;
  device::pdl_wait();
  if (row >= call.m || column >= call.n) return;
  const auto values = *reinterpret_cast<const RunStore::Acc*>(partials.at<float>({0, batch}, row, column));
  store(call, call.batch(batch), row, column, values);
}

DType accumulator_dtype(DType operands) {
  if (is_integer(operands)) return operands == DType::int64 ? DType::int64 : DType::int32;
  return size_of(operands) <= 4 ? DType::float32 : operands;
}

}  // namespace

SplitKPass::SplitKPass(const Gemm& gemm, int splits) : splits_(splits) {
  require(!gemm.up, "a gated product can't be finished in a separate pass");
  const int64_t leading = round_up(gemm.n, kRun);
  partials_ = {.argument = "the sums",
               .dtype = accumulator_dtype(gemm.a.dtype),
               .rows = gemm.m,
               .columns = gemm.n,
               .row_stride = leading,
               .column_stride = 1,
               .batch_strides = {gemm.batches() * gemm.m * leading, gemm.m * leading}};
}

void SplitKPass::reserve(Planner& planner) {
  if (!*this) return;
  scratch_ = planner.reserve(bytes());
  if (splits_ > 1) {
    planner.note("splits K ", splits_, " ways, and adds the parts in a fixed order in a second pass");
  } else {
    planner.note("applies the epilogue in a second pass");
  }
}

GemmCall SplitKPass::without_epilogue(const Context& context, const GemmCall& call) const {
  return {.m = call.m,
          .n = call.n,
          .k = call.k,
          .batches = call.batches,
          .inner_batches = call.inner_batches,
          .a = call.a,
          .b = call.b,
          .out = {context.scratch(scratch_),
                  partials_.dtype,
                  partials_.row_stride,
                  1,
                  {partials_.batch_strides[0], partials_.batch_strides[1]}}};
}

void SplitKPass::run(const Context& context, const Gemm& gemm, const GemmCall& call) const {
  const MatrixView partials = without_epilogue(context, call).out;
  if (splits_ == 1 && (is_half(gemm.a.dtype) || gemm.a.dtype == DType::float32)) {
    const ThreadMap threads(call.m, ceil_div(call.n, kRun));
    return device::launch(context, threads.grid(call.batches), epilogue_vectors, call, partials,
                          device::row_store_for<kRun>(gemm), threads);
  }
  const ThreadMap threads(call.m, call.n);
  visit(partials_.dtype, [&]<class T>(std::type_identity<T>) {
    device::launch(context, threads.grid(call.batches), split_k_reduce<Accumulator<T>>, call, partials,
                   splits_, threads);
  });
}

}  // namespace opsmith
