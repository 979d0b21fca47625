#include <algorithm>

#include "opsmith/cuda/launch.h"
#include "pack.h"

namespace opsmith {

struct Packing::Job {
  MatrixView from, to;
  int64_t rows, columns;
  uint32_t tiles_across, tiles_down, inner_copies, tiles, blocks;
  int* unsplittable;
};

namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;
constexpr int kPerThread = kTile * kTile / kThreads;
constexpr int kMaxBlocks = 2048;
constexpr int kSplitRun = 32;

/// The blocks of one launch serve the first job and then the second.
struct PackJobs {
  Packing::Job each[2];
};

__device__ float round_to_tf32(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

/// Infinities and NaN would meet zeros in the cross terms, the largest values would round to infinity, and
/// the low parts of the smallest would lose bits.
__device__ bool survives_splitting(float x) {
  return x == 0 || (fabsf(x) >= 0x1p-110f && fabsf(x) < 0x1.fp127f);
}

/// Copies tile by tile, an element at a time, since nothing is known of the source's alignment. A source
/// that is contiguous down its columns is turned in shared memory, so that both sides stay coalesced.
template <class Bits, bool kSplit>
__global__ __launch_bounds__(kThreads, sizeof(Bits) <= 4
                                           ? 4
                                           : 2) void pack_kernel(const __grid_constant__ PackJobs jobs) {
  const bool second = blockIdx.x >= jobs.each[0].blocks;
  const Packing::Job& job = jobs.each[second];
  const uint32_t block = blockIdx.x - (second ? jobs.each[0].blocks : 0);
  __shared__ Bits staging[kTile][kTile + 1];
  const int fast = threadIdx.x % kTile;
  const int slow = threadIdx.x / kTile;
  constexpr int kStep = kThreads / kTile;
  const bool transposes = job.from.column_stride != 1 && job.from.row_stride == 1;
  bool any_unsplittable = false;
  device::pdl_wait();

  for (uint32_t tile = block; tile < job.tiles; tile += job.blocks) {
    const uint32_t copy = tile / job.tiles_across / job.tiles_down;
    const BatchIndex batch{copy / job.inner_copies, copy % job.inner_copies};
    const int64_t row = int64_t{tile / job.tiles_across % job.tiles_down} * kTile;
    const int64_t column = int64_t{tile % job.tiles_across} * kTile;
    const int rows = static_cast<int>(min(job.rows - row, int64_t{kTile}));
    const int columns = static_cast<int>(min(job.columns - column, int64_t{kTile}));

    const Bits* from =
        job.from.at<Bits>(batch, row + (transposes ? fast : slow), column + (transposes ? slow : fast));
    const int64_t from_step = kStep * (transposes ? job.from.column_stride : job.from.row_stride);
    const int slow_end = fast < (transposes ? rows : columns) ? (transposes ? columns : rows) : 0;
    Bits held[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) held[i] = slow + i * kStep < slow_end ? from[i * from_step] : Bits{};
    if (transposes) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) staging[fast][slow + i * kStep] = held[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) held[i] = staging[slow + i * kStep][fast];
    }

    // A split run is written whole, zeros included, since the GEMM reads it whole.
    const int64_t place = kSplit ? 2 * column + fast + fast / kSplitRun * kSplitRun : column + fast;
    const int row_end = (kSplit ? fast / kSplitRun * kSplitRun : fast) < columns ? rows : 0;
    Bits* to = job.to.at<Bits>(batch, row + slow, place);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, to += kStep * job.to.row_stride) {
      if (slow + i * kStep >= row_end) break;
      if constexpr (kSplit) {
        any_unsplittable |= !survives_splitting(held[i]);
        to[0] = round_to_tf32(held[i]);
        to[kSplitRun] = round_to_tf32(held[i] - round_to_tf32(held[i]));
      } else {
        *to = held[i];
      }
    }
  }
  if constexpr (kSplit) {
    const int any = __syncthreads_or(any_unsplittable);
    if (threadIdx.x == 0) job.unsplittable[block] = any;
  }
}

int64_t tile_count(const Matrix& x, BatchIndex copies) {
  return ceil_div(x.rows, kTile) * ceil_div(x.columns, kTile) * copies.outer * copies.inner;
}

}  // namespace

bool has_aligned_rows(const Matrix& x, int alignment) {
  return x.row_major() && x.row_alignment() >= alignment &&
         std::ranges::none_of(x.batch_strides, [](int64_t stride) { return stride < 0; });
}

Packing::Packing(const Matrix& operand, const Dims& batch, Rule rule) : matrix_(operand), split_(rule.split) {
  by_rows_ =
      rule.need == Need::either ? prefers_rows(operand) || !operand.column_major() : rule.need == Need::rows;
  source_ = by_rows_ ? operand : operand.transposed();
  const int size = size_of(operand.dtype);
  const bool ragged = rule.whole_chunks && source_.columns * size % rule.alignment != 0;
  copied_ = operand && source_.rows * source_.columns > 0 &&
            (split_ || ragged || !has_aligned_rows(source_, rule.alignment));
  if (!copied_) return;
  require(size <= 8, operand.argument, " has strides [", operand.row_stride, ",", operand.column_stride,
          "], and ", operand.dtype, " isn't copied");

  Matrix copy = source_;
  if (split_) copy.columns = 2 * round_up(copy.columns, kSplitRun);
  copy.alignment = kMaxAlignment;
  copy.column_stride = 1;
  // Long rows start on a cache line, which is how TMA reads them.
  copy.row_stride = round_up(copy.columns, (copy.columns * size >= 512 ? 128 : 16) / size);
  int64_t stride = copy.rows * copy.row_stride;
  for (int i = batch.size() - 1; i >= 0; --i) {
    if (copy.batch_strides[i] == 0) continue;  // a shared matrix is copied once
    (i == batch.size() - 1 ? copies_.inner : copies_.outer) = batch[i];
    copy.batch_strides[i] = stride;
    stride *= batch[i];
  }
  matrix_ = by_rows_ ? copy : copy.transposed();
  require(tile_count(source_, copies_) <= INT32_MAX, operand.argument, " is too large to copy");
}

int64_t Packing::copy_bytes() const {
  const int64_t leading = by_rows_ ? matrix_.row_stride : matrix_.column_stride;
  return copied_ ? source_.rows * leading * copies_.outer * copies_.inner * size_of(source_.dtype) : 0;
}

double Packing::traffic() const { return static_cast<double>(copy_bytes()) * (split_ ? 1.5 : 2); }

void Packing::reserve(Planner& planner) {
  if (!copied_) return;
  copy_ = planner.reserve(copy_bytes());
  if (split_) {
    unsplittable_ =
        planner.reserve(std::min<int64_t>(tile_count(source_, copies_), kMaxBlocks) * sizeof(int));
    planner.note("copies ", source_.argument, ", split into high and low TF32 parts");
  } else {
    planner.note("copies ", source_.argument, " to align its ", by_rows_ ? "rows" : "columns",
                 ": their length is ", source_.columns, ", their stride ", source_.row_stride,
                 ", the step along them ", source_.column_stride, ", and the first is aligned to ",
                 source_.alignment, " bytes");
  }
}

Packing::Job Packing::job_for(const Context& context, MatrixView& view) const {
  if (!copied_) return {};
  const Dims& strides = matrix_.batch_strides;
  const MatrixView copy{context.scratch(copy_),
                        view.dtype,
                        matrix_.row_stride,
                        matrix_.column_stride,
                        {strides.size() > 1 ? strides[-2] : 0, matrix_.batch_stride()}};
  const auto tiles = static_cast<uint32_t>(tile_count(source_, copies_));
  Job job{.from = view,
          .to = copy,
          .rows = source_.rows,
          .columns = source_.columns,
          .tiles_across = static_cast<uint32_t>(ceil_div(source_.columns, kTile)),
          .tiles_down = static_cast<uint32_t>(ceil_div(source_.rows, kTile)),
          .inner_copies = static_cast<uint32_t>(copies_.inner),
          .tiles = tiles,
          .blocks = split_ ? std::min<uint32_t>(tiles, kMaxBlocks) : tiles,
          .unsplittable = context.scratch<int>(unsplittable_)};
  if (!by_rows_) {
    std::swap(job.from.row_stride, job.from.column_stride);
    std::swap(job.to.row_stride, job.to.column_stride);
  }
  view = copy;
  return job;
}

void Packing::run(const Context& context, MatrixView& view) const {
  MatrixView none;
  run_with(context, view, Packing(), none);
}

void Packing::run_with(const Context& context, MatrixView& view, const Packing& other,
                       MatrixView& other_view) const {
  if (!copied_ && !other.copied_) return;
  const PackJobs jobs{{job_for(context, view), other.job_for(context, other_view)}};
  const int size = size_of(view.dtype);
  const auto kernel = split_      ? pack_kernel<float, true>
                      : size == 1 ? pack_kernel<uint8_t, false>
                      : size == 2 ? pack_kernel<uint16_t, false>
                      : size == 4 ? pack_kernel<uint32_t, false>
                                  : pack_kernel<uint64_t, false>;
  device::launch(context, {int64_t{jobs.each[0].blocks} + jobs.each[1].blocks, kThreads}, kernel, jobs);
}

}  // namespace opsmith
