// Moving values into the order in which a kernel reads them. It happens at every run, since they may change.
#include "../column_store.cuh"
#include "opsmith/device/each.cuh"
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
  const int32_t* positions = nullptr;  ///< if the tiles' own aren't places in the values

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t chunk) const {
    Eight<T> eight;
    const int chunks = tiles.cut.width / 8;
    const int64_t line = chunk / chunks;
    const int left = static_cast<int>(chunk - line * chunks) * 8;
    int32_t position = tiles.position(line, left);
    const auto next = [&] { return positions ? positions[position++] : position++; };
    for (int i = 0; i < 8; ++i)
      eight.values[i] = tiles.has(line, left + i) ? values.at<T>(next(), 0) : T(0.0F);
    static_cast<Eight<T>*>(packed)[chunk] = eight;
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
    pairs[slot / 2].terms[slot % 2] = {slices.places[slot],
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
struct SpreadJob {
  static constexpr int kRows = 4;

  GemmCall call;
  device::RowStore<4> store;
  const int32_t* places;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const int64_t across = ceil_div(call.n, 4);
    const int64_t top = i / across * kRows;
    const int64_t left = i % across * 4;
    device::Vector<float, 4> sums[kRows];
    for (int j = 0; j < 4; ++j) {
      const int32_t place = places[std::min(left + j, call.n - 1)];
      for (int row = 0; row < kRows; ++row)
        sums[row].values[j] = place < 0 ? 0 : *call.b.at<float>({}, std::min(top + row, call.m - 1), place);
    }
#ifdef __CUDA_ARCH__
    const ColumnStore columns(call, store, left);
#pragma unroll
    for (int row = 0; row < kRows; ++row) columns(top + row, sums[row]);
#else
    for (int row = 0; row < kRows && top + row < call.m; ++row) {
      for (int j = 0; j < 4 && left + j < call.n; ++j)
        call.finish({}, top + row, left + j, sums[row].values[j]);
    }
#endif
  }
};

/// A thread turns a square of 8 × 8 in its registers, and a warp takes 8 across and 4 down.
struct TurnJob {
  MatrixView x;
  int64_t rows, columns;
  int slab_rows;
  uint4* turned;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const int64_t across = ceil_div(columns, 64);
    const int64_t warp = (elements - 1 - i) / 32;  // backwards, so that L2 is left with the first slabs
    const int64_t left = warp / 2 % across * 64 + i % 8 * 8;
    const int64_t top = warp / 2 / across * 64 + warp % 2 * 32 + i % 32 / 8 * 8;
    if (left >= columns) return;
    struct alignas(16) {
      uint32_t pairs[4];
    } lines[8];
    for (int row = 0; row < 8; ++row)
      reinterpret_cast<uint4&>(lines[row]) =
          *reinterpret_cast<const uint4*>(x.at<uint16_t>({}, std::min(top + row, rows - 1)) + left);
    uint4* to = turned + ((top / slab_rows * columns + left) * slab_rows + top % slab_rows) / 8;
    for (int column = 0; column < 8; ++column, to += slab_rows / 8) {
      const auto pair = [&](int row) {
        const uint32_t upper = lines[row].pairs[column / 2], lower = lines[row + 1].pairs[column / 2];
        return column % 2 ? upper >> 16 | (lower & 0xffff0000) : (upper & 0xffff) | lower << 16;
      };
      *to = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
};

struct PackAndTurnJob {
  TilesJob blocks, gathered;
  TurnJob turn;
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    if (i < blocks.elements) return blocks.compute<T>(i);
    i -= blocks.elements;
    i < gathered.elements ? gathered.compute<T>(i) : turn.compute<T>(i - gathered.elements);
  }
};

TilesJob tiles_job(const TensorView& values, const TilesView& tiles, void* packed) {
  return {{values.data, values.strides[0]}, tiles, packed, tiles.count * tiles.cut.area() / 8};
}

template <class Job>
void run_typed(const Context& context, DType dtype, const Job& job) {
  visit_real(dtype, [&]<class T>(std::type_identity<T>) { device::for_each_element<T>(context, job); });
}

}  // namespace

void pack_tiles(const Context& context, const TensorView& values, const TilesView& tiles, void* packed) {
  run_typed(context, values.dtype, tiles_job(values, tiles, packed));
}

void pack_terms(const Context& context, const TensorView& values, const SlicesView& slices, TermPair* pairs) {
  device::for_each_element<void>(
      context, TermsJob{{values.data, values.dtype, values.strides[0]}, slices, pairs, slices.slots});
}

void pack_columns(const Context& context, const MatrixView& from, int64_t rows, const int32_t* positions,
                  int64_t count, void* packed) {
  run_typed(context, from.dtype, ColumnsJob{from, positions, count, packed, rows * count / 8});
}

void pack_and_turn(const Context& context, const TensorView& values, const TilesView& blocks,
                   const TilesView& gathered, const int32_t* positions, const GemmCall& call, int slab_rows,
                   void* turned) {
  const TilesJob first = tiles_job(values, blocks, call.b.data);
  TilesJob second = tiles_job(values, gathered, static_cast<Eight<__half>*>(call.b.data) + first.elements);
  second.positions = positions;
  const int64_t squares = round_up(call.m, slab_rows) * round_up(call.k, 64) / 64;
  const TurnJob turn{call.a, call.m, call.k, slab_rows, static_cast<uint4*>(turned), squares};
  const PackAndTurnJob job{first, second, turn, first.elements + second.elements + squares};
  device::for_each_element<__half>(context, job);  // only bits move
}

void spread_columns(const Context& context, const Gemm& gemm, const GemmCall& call, const int32_t* places) {
  const int64_t threads = ceil_div(call.m, SpreadJob::kRows) * ceil_div(call.n, 4);
  device::for_each_element<void>(context, SpreadJob{call, device::RowStore<4>(gemm), places, threads});
}

}  // namespace opsmith::sparse
