#include "opsmith/cuda/launch.h"
#include "tile_mask.h"

namespace opsmith::attention {
namespace {

struct Job {
  Attention call;
  int heads, query_tiles, key_tiles;
  bool transposed;
  MaskTile* tiles;
  uint32_t* bits;
  float4* biases;
};

/// A block reads one tile along its keys, and then each thread gathers one word.
template <class T>
__global__ __launch_bounds__(kMaskWords) void find_tiles(const __grid_constant__ Job job) {
  constexpr int kRowsOfWarp = kMaskTile / (kMaskWords / 32);
  __shared__ uint32_t seen[kMaskTile][kMaskTile / 32 + 1];
  const Attention& call = job.call;
  const int line = blockIdx.x / job.key_tiles, matrix = line / job.query_tiles;
  const int first_row = threadIdx.x / 32 * kRowsOfWarp, lane = threadIdx.x % 32;
  const int first_query = line % job.query_tiles * kMaskTile,
            first_key = blockIdx.x % job.key_tiles * kMaskTile;
  const T* origin = call.mask.row<T>(matrix / job.heads, matrix % job.heads, 0);
  // Past an edge the last element repeats, which changes no tile's kind.
  const auto at = [&](int query, int key) {
    return origin[min(first_query + query, call.queries - 1) * call.mask.row_stride +
                  min(first_key + key, call.keys - 1) * call.mask.column_stride];
  };
  device::pdl_wait();

  T values[4 * kRowsOfWarp];
#pragma unroll
  for (int i = 0; i < 4 * kRowsOfWarp; ++i) values[i] = at(first_row + i / 4, lane + 32 * (i % 4));
  bool adds = false;
#pragma unroll
  for (int i = 0; i < 4 * kRowsOfWarp; ++i) {
    const auto value = static_cast<float>(values[i]);
    const bool is_seen = value != (sizeof(T) == 1 ? 0 : -INFINITY);
    adds |= sizeof(T) > 1 && is_seen && value != 0;
    const uint32_t lanes = __ballot_sync(~0U, is_seen);
    if (lane == 0) seen[first_row + i / 4][i % 4] = lanes;
  }
  adds = __syncthreads_or(adds);

  uint32_t word = 0;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const int row = threadIdx.x / 4, column = mask_column(threadIdx.x % 4, bit);
    const int query = job.transposed ? column : row, key = job.transposed ? row : column;
    word |= (seen[query][key / 32] >> key % 32 & 1) << bit;
  }
  const bool is_empty = __syncthreads_and(word == 0), is_full = __syncthreads_and(word == ~0U);
  if (!is_empty && !is_full) job.bits[int64_t{blockIdx.x} * kMaskWords + threadIdx.x] = word;
  const int flags = is_empty * MaskTile::kEmpty | !is_full * MaskTile::kBits | adds * MaskTile::kBiases;
  if (threadIdx.x == 0) job.tiles[blockIdx.x] = {0, static_cast<int>(blockIdx.x), flags};
  if (sizeof(T) == 1 || !adds) return;

  const auto bias = [&](int row, int column) {
    return static_cast<float>(job.transposed ? at(column, row) : at(row, column));
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < kMaskBiases; i += kMaskWords) {
    const int row = i / 512 * 16 + lane / 4, column = i / 32 % 16 * 8 + lane % 4 * 2;
    job.biases[int64_t{blockIdx.x} * kMaskBiases + i] = {bias(row, column), bias(row, column + 1),
                                                         bias(row + 8, column), bias(row + 8, column + 1)};
  }
}

}  // namespace

TensorTiles::TensorTiles(const Attention& call, bool transposed)
    : batches_(call.mask.batch_stride ? call.batches : 1),
      heads_(call.mask.head_stride ? call.heads : 1),
      query_tiles_(call.mask.row_stride ? ceil_div(call.queries, kMaskTile) : 1),
      key_tiles_(call.mask.column_stride ? ceil_div(call.keys, kMaskTile) : 1),
      transposed_(transposed),
      is_additive_(call.is_additive()) {}

void TensorTiles::reserve(Planner& planner) {
  tiles_ = planner.reserve(count() * int64_t{sizeof(MaskTile)});
  bits_ = planner.reserve(count() * kMaskWords * 4);
  if (is_additive_) biases_ = planner.reserve(count() * kMaskBiases * 16);
}

TileMask TensorTiles::run(const Context& context, const Attention& call) const {
  const Job job{call,
                static_cast<int>(heads_),
                static_cast<int>(query_tiles_),
                static_cast<int>(key_tiles_),
                transposed_,
                context.scratch<MaskTile>(tiles_),
                context.scratch<uint32_t>(bits_),
                context.scratch<float4>(biases_)};
  const auto kernel = call.mask_dtype == DType::boolean ? find_tiles<uint8_t>
                      : call.mask_dtype == DType::float32
                          ? find_tiles<float>
                          : visit_half(call.mask_dtype, []<class T>(T) { return find_tiles<T>; });
  device::launch(context, {count(), kMaskWords}, kernel, job);
  const int by_key = key_tiles_ > 1, by_query = query_tiles_ > 1 ? job.key_tiles : 0;
  const int matrix = job.query_tiles * job.key_tiles;
  return {.tiles = job.tiles,
          .bits = job.bits,
          .biases = job.biases,
          .batch_stride = batches_ > 1 ? job.heads * matrix : 0,
          .head_stride = heads_ > 1 ? matrix : 0,
          .row_stride = transposed_ ? by_key : by_query,
          .column_stride = transposed_ ? by_query : by_key};
}

}  // namespace opsmith::attention
