#include "finish.h"
#include "opsmith/device/launch.h"

namespace opsmith {
namespace {

constexpr int kThreads = 256;

/// A block takes 2^`width_bits` columns of as many rows as it has threads for.
template <class A>
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ GemmCall call,
                                                          const MatrixView sums, int splits, int width_bits,
                                                          uint32_t across, uint32_t down) {
  const int64_t column =
      (int64_t{blockIdx.x % across} << width_bits) + (threadIdx.x & ((1 << width_bits) - 1));
  const int64_t row =
      int64_t{blockIdx.x / across % down} * (kThreads >> width_bits) + (threadIdx.x >> width_bits);
  const int64_t batch = blockIdx.x / across / down;
  const A* part = sums.at<A>({0, batch}, row, column);
  device::await_previous_kernel();
  if (row >= call.m || column >= call.n) return;
  A sum{};
#pragma unroll 16
  for (int split = 0; split < splits; ++split) sum = sum + part[split * sums.batch_strides.outer];
  call.finish(call.batch(batch), row, column, sum);
}

DType sum_dtype(DType operands) {
  if (is_integer(operands)) return operands == DType::int64 ? DType::int64 : DType::int32;
  return size_of(operands) <= 4 ? DType::float32 : operands;
}

}  // namespace

Finishing::Finishing(const Gemm& gemm, int splits) : splits_(splits) {
  require(!gemm.up, "a gated product can't be finished in a separate pass");
  const int64_t leading = round_up(gemm.n, 4);
  sums_ = {.argument = "the sums",
           .dtype = sum_dtype(gemm.a.dtype),
           .rows = gemm.m,
           .columns = gemm.n,
           .row_stride = leading,
           .column_stride = 1,
           .batch_strides = {gemm.batches() * gemm.m * leading, gemm.m * leading}};
}

void Finishing::reserve(Planner& planner) {
  if (!*this) return;
  scratch_ = planner.reserve(bytes());
  if (splits_ > 1) {
    planner.note("splits K ", splits_, " ways, and adds the parts in a fixed order in a second pass");
  } else {
    planner.note("applies the epilogue in a second pass");
  }
}

GemmCall Finishing::without_epilogue(const Context& context, const GemmCall& call) const {
  return {.m = call.m,
          .n = call.n,
          .k = call.k,
          .batches = call.batches,
          .inner_batches = call.inner_batches,
          .a = call.a,
          .b = call.b,
          .out = {context.scratch(scratch_),
                  sums_.dtype,
                  sums_.row_stride,
                  1,
                  {sums_.batch_strides[0], sums_.batch_strides[1]}}};
}

void Finishing::run(const Context& context, const GemmCall& call) const {
  int width_bits = 0;
  while ((1 << width_bits) < kThreads && (1 << width_bits) < call.n) ++width_bits;
  const int64_t across = ceil_div(call.n, 1 << width_bits);
  const int64_t down = ceil_div(call.m, kThreads >> width_bits);
  visit(sums_.dtype, [&]<class T>(std::type_identity<T>) {
    device::launch(context, {across * down * call.batches, kThreads}, finish_kernel<Accumulator<T>>, call,
                   without_epilogue(context, call).out, splits_, width_bits, static_cast<uint32_t>(across),
                   static_cast<uint32_t>(down));
  });
}

}  // namespace opsmith
