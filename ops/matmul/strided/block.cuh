// One block of `cuda.strided`: it stages its operands, lets its workers multiply, and stores their sums.
#pragma once

#include "opsmith/device/cp_async.cuh"
#include "opsmith/device/pdl.cuh"
#include "opsmith/device/vector.h"
#include "workers.cuh"

namespace opsmith::strided {

template <class T>
inline constexpr int kChunk = 16 / sizeof(T);

/// How many elements an address lies past a multiple of 16 bytes.
template <class T>
__device__ int shift_of(const T* address) {
  return reinterpret_cast<uintptr_t>(address) / sizeof(T) % kChunk<T>;
}

struct Extent {
  int matrices, rows, columns;
};

/// Calls `use(shared_offset, address, begin, end)` for the thread's chunks of a tile, whose elements from
/// `begin` to `end` belong to it. Those two may lie outside the chunk.
template <class T, class Use>
__device__ void for_each_chunk(const TileLayout& layout, T* origin, Extent extent, const Use& use) {
  int lines = layout.by_rows ? extent.rows : extent.columns;
  int length = layout.by_rows ? extent.columns : extent.rows;
  if (layout.run != TileLayout::Run::line) length *= lines, lines = 1;
  if (layout.run == TileLayout::Run::tile) length *= extent.matrices, extent.matrices = 1;
  const int shift = shift_of(origin);
  const int runs = (extent.matrices - 1) * layout.runs.value() + lines;
  const int step = layout.lanes.value() * kChunk<T>;
  const auto [first_run, lane] = layout.lanes.divmod(threadIdx.x);
#pragma unroll 1
  for (int run = first_run < layout.runs_at_once ? first_run : runs; run < runs; run += layout.runs_at_once) {
    const auto [matrix, line] = layout.runs.divmod(run);
    const uint32_t start = shift + matrix * layout.matrix_pitch + line * layout.line_pitch;
    const int position = lane * kChunk<T> - start % kChunk<T>;
    T* address = origin + (matrix * layout.matrix_stride + line * layout.line_stride + position);
    int offset = start + position;
#pragma unroll 1
    for (int end = line < lines ? length - position : 0; end > 0;
         end -= step, address += step, offset += step)
      use(offset, address, end - length, end);
  }
}

template <class Worker>
class Block {
 public:
  using T = typename Worker::Element;

  __device__ Block(const Parameters& p, char* shared) : p_(p), shared_(shared) {
    const auto [tile, split] = p.splits.divmod(blockIdx.x);
    const auto [tile_row, tile_n] = p.tiles_n.divmod(tile);
    const auto [groups, tile_m] = p.tiles_m.divmod(tile_row);
    const auto [outer, group] = p.groups.divmod(groups);
    split_ = split;
    batch_ = {outer, group * p.matrices};
    row_ = tile_m * p.tile_m;
    column_ = tile_n * p.tile_n;
    extent_ = {min(p.matrices, static_cast<int>(p.call.inner_batches - batch_.inner)),
               min(p.tile_m, static_cast<int>(p.call.m) - row_),
               min(p.tile_n, static_cast<int>(p.call.n) - column_)};
    const int64_t first_k = split * p.split_k;
    terms_ = static_cast<int>(min(p.split_k, p.call.k - first_k));
    a_ = p.call.a.at<T>(batch_, row_, first_k);
    b_ = p.call.b.at<T>(batch_, first_k, column_);
  }

  __device__ void run() const {
    const auto [rest, column] = p_.across.divmod(Worker::kThreads == 32 ? warp_index() : threadIdx.x);
    const auto [parts, row] = p_.down.divmod(rest);
    const auto [matrix, part] = p_.parts.divmod(parts);
    const Place place{static_cast<int>(matrix), static_cast<int>(part), static_cast<int>(row),
                      static_cast<int>(column)};
    const bool works = place.matrix < extent_.matrices;
    Worker worker(p_, place, shift_of(a_) + place.matrix * p_.a.matrix_pitch,
                  p_.a.elements + shift_of(b_) + place.matrix * p_.b.matrix_pitch, extent_.rows,
                  extent_.columns);
    if (p_.finish == Finish::cluster) cluster_arrive();
    if (blockIdx.x < p_.prefetching_blocks) {
      for_each_input(0, [](int /*offset*/, const T* from, int /*end*/) { device::prefetch_to_l2(from); });
    }
    if (p_.call.addend.data) prefetch_bias();
    device::pdl_wait();

    // The first turns only load.
#pragma unroll 1
    for (int turn = 1 - kStages; turn * p_.depth < terms_; ++turn) {
      if (turn >= 0) {
        cute::cp_async_wait<kStages - 2>();
        __syncthreads();
      }
      load(turn + kStages - 1);
      if (turn >= 0 && works) worker.multiply(stage(turn), place.part, p_.parts.value(), depth_of(turn));
    }
    __syncthreads();

    if (p_.finish == Finish::chunks) {
      T* out = p_.call.out.at<T>(batch_, row_, column_);
      if (works)
        deposit(worker, reinterpret_cast<T*>(shared_) + shift_of(out) + place.matrix * p_.out.matrix_pitch);
      __syncthreads();
      return store_chunks(out);
    }
    if (works) deposit(worker, sums() + place.part * p_.out.elements + place.matrix * p_.out.matrix_pitch);
    __syncthreads();
    store_elements();
  }

 private:
  __device__ char* stage(int turn) const {
    return shared_ + turn % kStages * (p_.a.elements + p_.b.elements) * sizeof(T);
  }
  __device__ int depth_of(int turn) const { return min(p_.depth, terms_ - turn * p_.depth); }
  __device__ float* sums() const { return reinterpret_cast<float*>(shared_); }

  template <class Use>
  __device__ void for_each_input(int turn, const Use& use) const {
    const int k = turn * p_.depth;
    for_each_chunk(p_.a, a_ + k * p_.call.a.column_stride, {extent_.matrices, extent_.rows, depth_of(turn)},
                   [&](int offset, const T* from, int /*begin*/, int end) { use(offset, from, end); });
    for_each_chunk(
        p_.b, b_ + k * p_.call.b.row_stride, {extent_.matrices, extent_.columns, depth_of(turn)},
        [&](int offset, const T* from, int /*begin*/, int end) { use(p_.a.elements + offset, from, end); });
  }

  /// The tile's diagonal covers a vector along either side.
  __device__ void prefetch_bias() const {
    const int i = threadIdx.x;
    const MatrixView& bias = p_.call.addend;
    const int64_t offset =
        bias.offset(batch_, row_ + min(i, extent_.rows - 1), column_ + min(i, extent_.columns - 1));
    device::prefetch_to_l2(static_cast<const char*>(bias.data) +
                           offset * (bias.dtype == DType::float32 ? 4 : 2));
  }

  /// A chunk may begin before its tensor, but never before its allocation, which is aligned.
  __device__ void load(int turn) const {
    T* to = reinterpret_cast<T*>(stage(turn));
    if (turn * p_.depth < terms_) {
      for_each_input(turn, [&](int offset, const T* from, int end) {
        device::cp_async_zfill(to + offset, from, min(end, kChunk<T>) * sizeof(T));
      });
    }
    cute::cp_async_fence();
  }

  template <class Sum>
  __device__ void deposit(const Worker& worker, Sum* matrix) const {
    constexpr int kOutside = -(1 << 20);
#pragma unroll
    for (int i = 0; i < Worker::kRows; ++i) {
      const int row = worker.row(p_, i) < extent_.rows ? worker.row(p_, i) * p_.out.row_pitch() : kOutside;
#pragma unroll
      for (int j = 0; j < Worker::kColumns; ++j) {
        const int column =
            worker.column(p_, j) < extent_.columns ? worker.column(p_, j) * p_.out.column_pitch() : kOutside;
        if (row + column >= 0) matrix[row + column] = static_cast<Sum>(worker.sum(i, j));
      }
    }
  }

  __device__ void store_chunks(T* out) const {
    using Chunk = device::Vector<T, kChunk<T>>;
    for_each_chunk(p_.out, out, extent_, [&](int offset, T* to, int begin, int end) {
      const uint4 bits = *reinterpret_cast<const uint4*>(shared_ + offset * sizeof(T));
      if (begin <= 0 && end >= kChunk<T>) return void(*reinterpret_cast<uint4*>(to) = bits);
#pragma unroll
      for (int i = 0; i < kChunk<T>; ++i) {
        if (i >= begin && i < end) to[i] = reinterpret_cast<const Chunk&>(bits).values[i];
      }
    });
  }

  /// One of the block's results, in the order of the output's lines.
  struct Result {
    __device__ Result(const Parameters& p, Extent extent, int index) {
      const auto [lines, position] = p.out_length.divmod(index);
      const auto [in_group, line] = p.out_lines.divmod(lines);
      matrix = in_group;
      row = p.out.by_rows ? line : position;
      column = p.out.by_rows ? position : line;
      offset = matrix * p.out.matrix_pitch + line * p.out.line_pitch + position;
      exists = matrix < extent.matrices && row < extent.rows && column < extent.columns;
    }

    int matrix, row, column, offset;
    bool exists;
  };

  static __device__ float total(const float* first, int count, int step) {
    float sum = *first;
#pragma unroll 4
    for (int i = 1; i < count; ++i) sum += first[i * step];
    return sum;
  }

  /// A cluster's blocks own the results in turn, a warp's worth at a time.
  __device__ void store_elements() const {
    const int count = extent_.matrices * p_.out_lines.value() * p_.out_length.value();
    const bool clustered = p_.finish == Finish::cluster;
    const int ranks = clustered ? p_.splits.value() : 1;
    const int rank = clustered ? split_ : 0;
    float* inbox = reinterpret_cast<float*>(shared_ + p_.inbox);
    if (clustered) {
      cluster_wait();  // Every block has begun, so its memory may be written.
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const Result result(p_, extent_, i);
        const int owner = i / 32 & (ranks - 1);
        if (result.exists)
          *in_block(inbox + i + 32 * (rank - owner), owner) =
              total(sums() + result.offset, p_.parts.value(), p_.out.elements);
      }
      cluster_arrive<true>();
      cluster_wait();
    }
#pragma unroll 1
    for (int i = (threadIdx.x / 32 * ranks + rank) * 32 + threadIdx.x % 32; i < count;
         i += blockDim.x * ranks) {
      const Result result(p_, extent_, i);
      if (!result.exists) continue;
      const float sum = clustered ? total(inbox + i - 32 * rank, ranks, 32)
                                  : total(sums() + result.offset, p_.parts.value(), p_.out.elements);
      const BatchIndex batch{batch_.outer, batch_.inner + result.matrix};
      const int row = row_ + result.row;
      const int column = column_ + result.column;
      if (p_.finish == Finish::partials) {
        *p_.call.out.at<float>({split_, batch.outer * p_.call.inner_batches + batch.inner}, row, column) =
            sum;
      } else if (p_.is_bare) {
        *p_.call.out.at<T>(batch, row, column) = static_cast<T>(sum);
      } else {
        p_.call.finish(batch, row, column, sum);
      }
    }
  }

  template <bool kReleases = false>
  static __device__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
    kReleases ? __cluster_barrier_arrive() : __cluster_barrier_arrive_relaxed();
#endif
  }
  static __device__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_wait();
#endif
  }
  static __device__ float* in_block(float* address, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
    address = static_cast<float*>(__cluster_map_shared_rank(address, rank));
#endif
    return address;
  }

  const Parameters& p_;
  char* shared_;
  const T *a_, *b_;
  BatchIndex batch_;
  int split_, row_, column_, terms_;
  Extent extent_;
};

template <class Worker>
__global__ __launch_bounds__(kMaxThreads, Worker::kSums > 32 ? 2
                                          : Worker::kSums > 16
                                              ? 3
                                              : 4) void strided_gemm(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(16) char shared[];
  Block<Worker>(p, shared).run();
}

}  // namespace opsmith::strided
