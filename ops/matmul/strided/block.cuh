// One block of `cuda.strided`: it stages its operands, lets its workers multiply, and stores their sums.
#pragma once

#include "copier.cuh"
#include "opsmith/device/cp_async.cuh"
#include "opsmith/device/pdl.cuh"
#include "opsmith/device/vector.h"
#include "workers.cuh"

namespace opsmith::strided {

struct Extent {
  int matrices, rows, columns;
};

/// The aligned 16 bytes in which each operand ends, or null if it fills them. A copy of part of a chunk still
/// counts as a read of all of it, so these are read by elements.
struct LastChunks {
  const void *a, *b;
};

template <class Worker>
class Block {
 public:
  using T = typename Worker::Element;

  __device__ Block(const Parameters& p, const LastChunks& last, char* shared)
      : p_(p), last_(last), shared_(shared) {
    const auto [tile, split] = p.splits.divmod(blockIdx.x);
    const auto [tile_row, tile_n] = p.tiles_n.divmod(tile);
    const auto [groups, tile_m] = p.tiles_m.divmod(tile_row);
    const auto [outer, group] = p.groups.divmod(groups);
    split_ = split;
    batch_ = {outer, group * p.matrices};
    row_ = kept<int>(tile_m * p.tile_m);
    column_ = kept<int>(tile_n * p.tile_n);
    extent_ = {kept(min(p.matrices, static_cast<int>(p.call.inner_batches) - static_cast<int>(batch_.inner))),
               kept(min(p.tile_m, static_cast<int>(p.call.m) - row_)),
               kept(min(p.tile_n, static_cast<int>(p.call.n) - column_))};
  }

  /// All that can be worked out before `pdl_wait` is, since small products take little longer than that.
  __device__ void run() const {
    const int first_k = split_ * p_.split_k;
    const int terms = kept(min(p_.split_k, static_cast<int>(p_.call.k) - first_k));
    const T* a = p_.call.a.at<T>(batch_, row_, first_k);
    const T* b = p_.call.b.at<T>(batch_, first_k, column_);
    const Input inputs[] = {{p_.a, a, 0, extent_.matrices, extent_.rows},
                            {p_.b, b, p_.a.elements, extent_.matrices, extent_.columns}};
    if (blockIdx.x < p_.prefetching_blocks) {
      for_each_input(
          inputs, 0, min(terms, p_.depth),
          [](int /*offset*/, const T* from, int /*begin*/, int /*end*/) { device::prefetch_to_l2(from); });
      if (p_.call.addend.data) prefetch_bias();
    }
    if (p_.finish == Finish::cluster) cluster_arrive();

    const Place place = place_of_worker();
    const bool works = place.matrix < extent_.matrices;
    Worker worker(p_, place, shift_of(a) + place.matrix * p_.a.matrix_pitch,
                  p_.a.elements + shift_of(b) + place.matrix * p_.b.matrix_pitch, extent_.rows,
                  extent_.columns);
    const bool stores_chunks = p_.finish == Finish::chunks;
    const BatchIndex out_batch = p_.finish == Finish::partials
                                     ? BatchIndex{split_, batch_.outer * p_.call.inner_batches + batch_.inner}
                                     : batch_;
    const int64_t out_offset = kept(p_.call.out.offset(out_batch, row_, column_));
    T* out = static_cast<T*>(p_.call.out.data) + out_offset;
    const int own_sums = kept(place.matrix * p_.out.matrix_pitch +
                              (stores_chunks ? shift_of(out) : place.part * p_.out.elements));
    device::pdl_wait();

    // The first turns only load. A group of copies is committed for every turn, even one that has none.
    int loaded = 0;
#pragma unroll 1
    for (int turn = 1 - kStages; turn * p_.depth < terms; ++turn) {
      if (turn >= 0) {
        device::cp_async_wait<kStages - 2>();
        __syncthreads();
      }
      if (loaded < terms) load(inputs, stage(turn + kStages - 1), loaded, min(p_.depth, terms - loaded));
      device::cp_async_commit();
      loaded += p_.depth;
      if (turn >= 0 && works)
        worker.multiply(shared_, stage(turn), place.part, p_.parts.value(),
                        min(p_.depth, terms - turn * p_.depth));
    }
    __syncthreads();

    if (stores_chunks) {
      if (works) deposit(worker, reinterpret_cast<T*>(shared_) + own_sums);
      return store_chunks(out);
    }
    if (works) deposit(worker, sums() + own_sums);
    __syncthreads();
    store_elements(out_offset);
  }

 private:
  using Input = Copier<const T>;

  __device__ Place place_of_worker() const {
    const auto [rest, column] = p_.across.divmod(Worker::kThreads == 32 ? warp_index() : threadIdx.x);
    const auto [parts, row] = p_.down.divmod(rest);
    const auto [matrix, part] = p_.parts.divmod(parts);
    return {kept<int>(matrix), kept<int>(part), kept<int>(row), kept<int>(column)};
  }

  __device__ int stage(uint32_t turn) const { return kept<int>(turn % kStages * p_.stage_bytes); }
  __device__ float* sums() const { return reinterpret_cast<float*>(shared_); }

  template <class Use>
  __device__ void for_each_input(const Input (&inputs)[2], int k, int depth, const Use& use) const {
    inputs[0].for_each_chunk(depth, k * p_.call.a.column_stride, use);
    inputs[1].for_each_chunk(depth, k * p_.call.b.row_stride, use);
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
  __device__ void load(const Input (&inputs)[2], int to, int k, int depth) const {
    for_each_input(inputs, k, depth, [&](int offset, const T* from, int /*begin*/, int end) {
      char* place = shared_ + (to + offset * int{sizeof(T)});
      if (from != last_.a && from != last_.b)
        return device::cp_async_zfill(place, from, min(end, kChunk<T>) * sizeof(T));
#pragma unroll 1
      for (int i = 0; i < kChunk<T>; ++i) reinterpret_cast<T*>(place)[i] = i < end ? from[i] : T{};
    });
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
    const Copier<T> copier(p_.out, out, 0, extent_.matrices, extent_.rows);
    __syncthreads();
    copier.for_each_chunk(extent_.columns, 0, [&](int offset, T* to, int begin, int end) {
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
  __device__ void store_elements(int64_t out_offset) const {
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
      const int64_t offset = out_offset + p_.call.out.offset({0, result.matrix}, result.row, result.column);
      if (p_.finish == Finish::partials) {
        static_cast<float*>(p_.call.out.data)[offset] = sum;
      } else if (p_.is_bare) {
        static_cast<T*>(p_.call.out.data)[offset] = static_cast<T>(sum);
      } else {
        p_.call.finish({batch_.outer, batch_.inner + result.matrix}, row_ + result.row,
                       column_ + result.column, sum);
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
  const LastChunks& last_;
  char* shared_;
  BatchIndex batch_;
  int split_, row_, column_;
  Extent extent_;
};

template <class Worker>
__global__ __launch_bounds__(kMaxThreads,
                             Worker::kSums > 32 ? 2
                             : Worker::kSums >= 16
                                 ? 3
                                 : 4) void strided_gemm(const __grid_constant__ Parameters p,
                                                        const __grid_constant__ LastChunks last) {
  Block<Worker>(p, last, dynamic_shared_memory()).run();
}

}  // namespace opsmith::strided
