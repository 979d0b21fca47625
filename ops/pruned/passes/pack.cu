// Packs values into the order in which a kernel reads them. It runs at every call, since they may change.
#include "../column_store.cuh"
#include "opsmith/device/each.cuh"
#include "opsmith/device/vector.h"
#include "passes.h"

namespace opsmith::sparse {
namespace {

template <class T>
using Eight = device::Vector<T, 8>;

/// A thread for each eight elements of a line.
struct TilesJob {
  Dense values;
  TilesView tiles;
  void* packed;
  int64_t elements;
  const int32_t* positions = nullptr;  ///< if set, maps the tiles' positions to indices in the values

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t chunk) const {
    const int64_t line = tiles.tiling.width == 64 ? chunk / 8 : chunk / (tiles.tiling.width / 8);
    const int left = static_cast<int>(chunk * 8 - line * tiles.tiling.width);
    const auto present = static_cast<uint8_t>(tiles.masks[line] >> left);
    int32_t position = tiles.position(line, left);
    Eight<T> eight{};
    if (positions || values.row_stride != 1) {
      for (int i = 0; i < 8; ++i) {
        if (present >> i & 1)
          eight.values[i] = values.at<T>(positions ? positions[position++] : position++, 0);
      }
    } else {  // far fewer instructions, which are what bounds this pass
      const T* first = &values.at<T>(position, 0);
      for (int i = 0, taken = 0; i < 8; ++i) {
        if (present >> i & 1) eight.values[i] = first[taken++];
      }
    }
    static_cast<Eight<T>*>(packed)[chunk] = eight;
  }
};

/// A thread for each eight elements of a line.
struct MaskedTilesJob {
  Dense weight;
  bool in_vectors;  ///< whether each eight elements of the weight's rows are an aligned vector
  TilesView tiles;
  void* packed;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t chunk) const {
    const int64_t line = tiles.tiling.width == 64 ? chunk / 8 : chunk / (tiles.tiling.width / 8);
    const int left = static_cast<int>(chunk * 8 - line * tiles.tiling.width);
    const auto present = static_cast<uint8_t>(tiles.masks[line] >> left);
    Eight<T> eight{};
    if (present) {
      const auto tile = static_cast<int32_t>(line) / tiles.tiling.height;
      const T* first = &weight.at<T>(tiles.row_offsets[tile] + line - tile * tiles.tiling.height,
                                     tiles.column_offsets[tile] + left);
      if (in_vectors) eight = *reinterpret_cast<const Eight<T>*>(first);
      for (int i = 0; i < 8; ++i) {
        if (!(present >> i & 1)) {
          eight.values[i] = T(0.0F);
        } else if (!in_vectors) {
          eight.values[i] = first[i * weight.column_stride];
        }
      }
    }
    static_cast<Eight<T>*>(packed)[chunk] = eight;
  }
};

/// Adjacent threads take adjacent entries of a row, and each takes several, so that its loads overlap.
struct EntriesJob {
  static constexpr int kPerThread = 4;

  Dense weight;
  const int32_t* indptr;
  const int32_t* indices;
  void* values;
  int64_t row_threads;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t thread) const {
    const int64_t row = thread / row_threads;
    const int64_t end = indptr[row + 1];
    for (int64_t first = indptr[row] + thread - row * row_threads; first < end;
         first += kPerThread * row_threads) {
      T held[kPerThread];
      for (int i = 0; i < kPerThread; ++i)
        held[i] = weight.at<T>(row, indices[std::min(first + i * row_threads, end - 1)]);
      for (int i = 0; i < kPerThread; ++i) {
        if (first + i * row_threads < end) static_cast<T*>(values)[first + i * row_threads] = held[i];
      }
    }
  }
};

struct TermsJob {
  MatrixView values;
  SlicesView slices;
  TermPair* pairs;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t slot) const {
    const int32_t position = slices.positions[slot];
    pairs[slot / 2].terms[slot % 2] = {slices.metadata[slot],
                                       position < 0 ? 0 : values.load<float>({}, position, 0)};
  }
};

struct ColumnsJob {
  MatrixView from;
  const int32_t* positions;
  int64_t count;
  void* packed;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const int64_t row = i / (count / 8);
    const auto own = reinterpret_cast<const Eight<int32_t>*>(positions)[i - row * (count / 8)];
    Eight<T> eight;
    for (int j = 0; j < 8; ++j)
      eight.values[j] = own.values[j] < 0 ? T(0.0F) : *from.at<T>({}, row, own.values[j]);
    static_cast<Eight<T>*>(packed)[i] = eight;
  }
};

/// A thread for four columns of some rows.
struct ScatterJob {
  static constexpr int kRows = 4;

  GemmCall call;
  device::RowStore<4> store;
  const int32_t* new_indices;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const int64_t across = ceil_div(call.n, 4);
    const int64_t top = i / across * kRows;
    const int64_t left = i % across * 4;
    device::Vector<float, 4> acc[kRows];
    for (int j = 0; j < 4; ++j) {
      const int32_t new_index = new_indices[std::min(left + j, call.n - 1)];
      for (int row = 0; row < kRows; ++row)
        acc[row].values[j] =
            new_index < 0 ? 0 : *call.b.at<float>({}, std::min(top + row, call.m - 1), new_index);
    }
#ifdef __CUDA_ARCH__
    const ColumnStore columns(call, store, left);
#pragma unroll
    for (int row = 0; row < kRows; ++row) columns(top + row, acc[row]);
#else
    for (int row = 0; row < kRows && top + row < call.m; ++row) {
      for (int j = 0; j < 4 && left + j < call.n; ++j)
        call.finish({}, top + row, left + j, acc[row].values[j]);
    }
#endif
  }
};

struct BlocksAndGatheredJob {
  TilesJob blocks, gathered;
  int* counters;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    if (i < blocks.elements) return blocks.compute<T>(i);
    i -= blocks.elements;
    if (i < gathered.elements) return gathered.compute<T>(i);
    counters[i - gathered.elements] = 0;
  }
};

TilesJob tiles_job(const TensorView& values, const TilesView& tiles, void* packed) {
  return {{values.data, values.strides[0]}, tiles, packed, tiles.count * tiles.tiling.area() / 8};
}

template <class Job>
void run_typed(const Context& context, DType dtype, const Job& job) {
  visit_real(dtype, [&]<class T>(std::type_identity<T>) { device::for_each_element<T>(context, job); });
}

}  // namespace

void pack_tiles(const Context& context, const TensorView& values, const TilesView& tiles, void* packed) {
  run_typed(context, values.dtype, tiles_job(values, tiles, packed));
}

void pack_masked_tiles(const Context& context, const TensorView& weight, const TilesView& tiles,
                       void* packed) {
  const bool in_vectors = is_half(weight.dtype) && weight.alignment >= 16 && weight.strides[1] == 1 &&
                          weight.strides[0] % 8 == 0 && weight.shape[1] % 8 == 0;
  run_typed(
      context, weight.dtype,
      MaskedTilesJob{Dense::of(weight), in_vectors, tiles, packed, tiles.count * tiles.tiling.area() / 8});
}

void gather_entries(const Context& context, const TensorView& weight, const Pattern& pattern, void* values) {
  if (pattern.nnz() == 0) return;
  const int64_t row_threads = round_up(ceil_div(pattern.nnz(), pattern.rows() * EntriesJob::kPerThread), 32);
  run_typed(context, weight.dtype,
            EntriesJob{Dense::of(weight), pattern.indptr().as<int32_t>(), pattern.indices().as<int32_t>(),
                       values, row_threads, pattern.rows() * row_threads});
}

void pack_terms(const Context& context, const TensorView& values, const SlicesView& slices, TermPair* pairs) {
  device::for_each_element<void>(
      context, TermsJob{{values.data, values.dtype, values.strides[0]}, slices, pairs, slices.slots});
}

void pack_columns(const Context& context, const MatrixView& from, int64_t rows, const int32_t* positions,
                  int64_t count, void* packed) {
  run_typed(context, from.dtype, ColumnsJob{from, positions, count, packed, rows * count / 8});
}

void pack_blocks_and_gathered(const Context& context, const TensorView& values, const TilesView& blocks,
                              const TilesView& gathered, const int32_t* positions, void* packed,
                              std::span<int> counters) {
  const TilesJob first = tiles_job(values, blocks, packed);
  TilesJob second = tiles_job(values, gathered, static_cast<Eight<__half>*>(packed) + first.elements);
  second.positions = positions;
  const BlocksAndGatheredJob job{first, second, counters.data(),
                                 first.elements + second.elements + std::ssize(counters)};
  device::for_each_element<__half>(context, job);  // only bits move
}

void scatter_columns(const Context& context, const Gemm& gemm, const GemmCall& call,
                     const int32_t* new_indices) {
  const int64_t threads = ceil_div(call.m, ScatterJob::kRows) * ceil_div(call.n, 4);
  device::for_each_element<void>(context,
                                 ScatterJob{call, device::row_store_for<4>(gemm), new_indices, threads});
}

}  // namespace opsmith::sparse
