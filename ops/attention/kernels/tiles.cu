// Attention in one kernel, over only the tiles of the mask that have entries. As in FlashAttention, a block
// keeps a band of queries and streams keys and values past them, and the scores never leave its registers.
#include "../direct.h"
#include "opsmith/device/activation.cuh"
#include "opsmith/device/launch.h"
#include "opsmith/device/mma_sync.cuh"
#include "opsmith/device/shared_tile.cuh"
#include "opsmith/sparse/tiles.h"

namespace opsmith::sparse {
namespace {

constexpr int kKeys = 64;  // of a tile
constexpr int kThreads = 128;
constexpr int kWidest = 128;

template <class Combine>
__device__ float across_quad(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

/// A warp's `kSlices` slices of 16 queries. A thread has two rows of each, and two columns in every eight:
/// element e of a group is in row `quad + 8·(e / 2)` and column `2·(lane % 4) + e % 2`.
template <class T, int kDim, int kSlices>
struct WarpRows {
  static constexpr int kHeight = 4 * 16 * kSlices;
  using Queries = device::SharedTile<kHeight, kDim>;
  using Keys = device::SharedTile<kKeys, kDim>;
  using Scores = float[kSlices][kKeys / 8][4];
  using Masks = uint64_t[kSlices][2];

  float sums[kSlices][kDim / 8][4] = {};
  float peaks[kSlices][2];
  float totals[kSlices][2] = {};  ///< of this thread's columns alone

  __device__ WarpRows() {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) peaks[i / 2][i % 2] = -INFINITY;
  }

  static __device__ int top(int slice) { return (threadIdx.x / 32 * kSlices + slice) * 16; }
  static __device__ int row(int slice, int half) { return top(slice) + threadIdx.x % 32 / 4 + 8 * half; }

  static __device__ void score(Queries queries, Keys keys, Scores& scores) {
#pragma unroll
    for (int column = 0; column < kDim; column += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) queries.read(top(slice), column, a[slice]);
#pragma unroll
      for (int group = 0; group < kKeys / 8; group += 2) {
        uint32_t b[4];
        keys.read(8 * group, column, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(scores[slice][group], a[slice], b[0], b[2]);
          device::mma_sync<T>(scores[slice][group + 1], a[slice], b[1], b[3]);
        }
      }
    }
  }

  static __device__ void hide(const Masks& masks, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const uint64_t own = masks[i / 2][i % 2] >> threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        if (!(own >> (j / 2 * 8 + j % 2) & 1)) scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
      }
    }
  }

  /// Turns scores into weights under each row's new peak, and brings the sums so far under it too.
  __device__ void weigh(Scores& scores, float scale_log2) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int slice = i / 2;
      const int half = i % 2;
      float peak = peaks[slice][half];
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) peak = fmaxf(peak, scores[slice][j / 2][2 * half + j % 2]);
      peak = across_quad(peak, [](float a, float b) { return fmaxf(a, b); });
      const float base = peak == -INFINITY ? 0 : peak;  // of a row that has met no key yet
      const float decay = device::quick_exp2((peaks[slice][half] - base) * scale_log2);
      peaks[slice][half] = peak;
      totals[slice][half] *= decay;
#pragma unroll
      for (int j = 0; j < kDim / 4; ++j) sums[slice][j / 2][2 * half + j % 2] *= decay;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        float& score = scores[slice][j / 2][2 * half + j % 2];
        score = device::quick_exp2((score - base) * scale_log2);
        totals[slice][half] += score;
      }
    }
  }

  /// Two groups of sums lie in a thread just as one MMA's first operand must.
  __device__ void add_values(const Scores& weights, Keys values) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int i = 0; i < 4 * kSlices; ++i) {
        const float* pair = weights[i / 4][key / 8 + i / 2 % 2] + i % 2 * 2;
        a[i / 4][i % 4] = device::pack<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int group = 0; group < kDim / 8; group += 2) {
        uint32_t b[4];
        values.read_transposed(key, 8 * group, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(sums[slice][group], a[slice], b[0], b[1]);
          device::mma_sync<T>(sums[slice][group + 1], a[slice], b[2], b[3]);
        }
      }
    }
  }

  /// By way of the warp's own rows of the queries, so that memory gets whole chunks.
  __device__ void store(Queries staging, const Dense& out, int64_t first_row, const Attention& call) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const float total = across_quad(totals[i / 2][i % 2], [](float a, float b) { return a + b; });
      const float factor = total == 0 ? 0 : 1 / total;
#pragma unroll
      for (int group = 0; group < kDim / 8; ++group) {
        const float* pair = sums[i / 2][group] + i % 2 * 2;
        reinterpret_cast<uint32_t*>(&staging.chunk(row(i / 2, i % 2), 8 * group))[lane % 4] =
            device::pack<T>(pair[0] * factor, pair[1] * factor);
      }
    }
    __syncwarp();
    const int column = lane % Queries::kChunks * 8;
#pragma unroll 4
    for (int at = top(0) + lane / Queries::kChunks; at < top(kSlices); at += 32 / Queries::kChunks) {
      if (first_row + at < call.queries && column < call.width) {
        reinterpret_cast<uint4&>(out.at<T>(first_row + at, column)) =
            reinterpret_cast<const uint4&>(staging.chunk(at, column));
      }
    }
  }
};

template <class T, int kDim, int kSlices>
__global__ __launch_bounds__(kThreads, 2) void attend(const __grid_constant__ Attention call,
                                                      const __grid_constant__ TilesView tiles) {
  using Rows = WarpRows<T, kDim, kSlices>;
  extern __shared__ __align__(128) char shared[];
  const typename Rows::Queries queries{shared};
  const typename Rows::Keys keys{queries.data + queries.kBytes};
  const typename Rows::Keys values{keys.data + keys.kBytes};
  // A head's bands run together, so that L2 holds its keys and values.
  const int64_t head = blockIdx.x / tiles.band_count;
  const Dense k = call.matrix<T>(call.k, head);
  const Dense v = call.matrix<T>(call.v, head);
  const auto fetch = [](auto tile, const Dense& from, int64_t first, int64_t rows, int64_t columns) {
    tile.template fetch<kThreads>(&from.at<uint16_t>(first, 0), from.row_stride, rows - first, columns);
    cute::cp_async_fence();
  };
  const auto await_copies = [] {
    cute::cp_async_wait<0>();
    __syncthreads();
  };
  const auto scale_log2 = static_cast<float>(call.scale * M_LOG2E);
  device::await_previous_kernel();

  const int band = tiles.longest_first[blockIdx.x % tiles.band_count];
  const int64_t first_row = int64_t{band} * Rows::kHeight;
  const int end = tiles.offsets[band + 1];
  int tile = tiles.offsets[band];
  int left = tiles.lefts[tile];
  fetch(queries, call.matrix<T>(call.q, head), first_row, call.queries, call.depth);
  fetch(keys, k, left, call.keys, call.depth);
  Rows rows;
#pragma unroll 1
  for (; tile < end; ++tile) {
    typename Rows::Masks masks;
    uint64_t some = 0, all = ~uint64_t{0};
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      masks[i / 2][i % 2] = tiles.masks[int64_t{tile} * Rows::kHeight + Rows::row(i / 2, i % 2)];
      some |= masks[i / 2][i % 2];
      all &= masks[i / 2][i % 2];
    }
    const int next = tiles.lefts[min(tile + 1, end - 1)];

    // Values arrive while the keys are used, and the next keys while the values are.
    await_copies();
    fetch(values, v, left, call.keys, call.width);
    const bool has_work = __any_sync(~0u, some != 0);
    typename Rows::Scores scores = {};
    if (has_work) Rows::score(queries, keys, scores);
    if (has_work && ~all != 0) Rows::hide(masks, scores);
    await_copies();
    if (tile + 1 < end) fetch(keys, k, left = next, call.keys, call.depth);
    if (!has_work) continue;
    rows.weigh(scores, scale_log2);
    rows.add_values(scores, values);
  }
  rows.store(queries, call.matrix<T>(call.out, head), first_row, call);
}

class AttentionByTiles : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Layout& q = problem["q"];
    require(is_half(q.dtype), "tensor cores would round ", q.dtype);
    for (const char* name : {"q", "k", "v", "out"}) {
      const Layout& x = problem[name];
      require(x.shape[3] <= kWidest, name, " has ", x.shape[3], " features, and a tile holds ", kWidest);
      require(x.numel() > 0 && x.alignment == 16 && x.strides[3] == 1 &&
                  (x.shape[3] | x.strides[0] | x.strides[1] | x.strides[2]) % 8 == 0,
              name, " is ", x, ", whose rows aren't whole, aligned 16-byte vectors");
    }
    // A score's peak is taken before it is scaled.
    require(!problem.has("scale") || (problem.real("scale") > 1e-30 && problem.real("scale") < 1e30),
            "scale isn't a positive float32");
    const auto& mask = problem.prepared<Pattern>("mask");
    require_canonical(mask);
    for (const int height : {128, 64}) {
      const auto tiles = static_cast<double>(TileCount::of(offers.context(), mask, {height, kKeys}).tiles);
      require_modest(problem, "the mask's tiles", 12 * tiles * height);
      const auto heads = static_cast<double>(q.shape[0] * q.shape[1]);
      const double busy =
          std::min(1.0, heads * ceil_div(mask.rows(), height) / problem.gpu().multiprocessors);
      const double flops = 4 * heads * tiles * height * kKeys * dim_of(problem);
      offers.add({{"height", height}}, 4e-6 + flops / (busy * (height == 128 ? 330e12 : 280e12)));
    }
  }

  AttentionByTiles(const Problem& problem, Planner& planner)
      : cut_{planner.config()["height"] == 128 ? 128 : 64, kKeys},
        dim_(dim_of(problem)),
        kernel_(problem["q"].dtype == DType::float16 ? pick<__half>() : pick<__nv_bfloat16>()) {
    const auto& mask = problem.prepared<Pattern>("mask");
    planner.note(TileCount::of(planner.context(), mask, cut_).tiles, " tiles of ", cut_.height, "x", kKeys,
                 " hold the mask's ", mask.nnz(), " entries");
    planner.uses_tensor_cores();
    device::allow_full_shared_memory(planner.context(), reinterpret_cast<const void*>(kernel_));
  }

  void prepare(const Context& context, const Call& call) const override { tiles(context, call); }

  void run(const Context& context, const Call& call) const override {
    const Attention attention(call);
    const TilesView& view = tiles(context, call);
    const int shared_bytes = (cut_.height + 2 * kKeys) * dim_ * 2;
    device::launch(context, {attention.all_heads * view.band_count, kThreads, shared_bytes}, kernel_,
                   attention, view);
  }

 private:
  using Function = void (*)(Attention, TilesView);

  static int dim_of(const Problem& problem) {
    return std::max(problem["q"].shape[3], problem["v"].shape[3]) <= 64 ? 64 : kWidest;
  }

  template <class T>
  Function pick() const {
    if (cut_.height == 128) return dim_ == 64 ? attend<T, 64, 2> : attend<T, kWidest, 2>;
    return dim_ == 64 ? attend<T, 64, 1> : attend<T, kWidest, 1>;
  }

  const TilesView& tiles(const Context& context, const Call& call) const {
    return Tiles::of(context, call.prepared<Pattern>("mask"), cut_).view;
  }

  Cut cut_;
  int dim_;
  Function kernel_;
};

const KernelOf<AttentionByTiles> kernel({.name = "cute.tiles", .operators = "sparse_attention"});

}  // namespace
}  // namespace opsmith::sparse
