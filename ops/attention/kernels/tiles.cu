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
constexpr int kStages = 2;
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
  /// The keys that are scored at once: half a tile's, where the sums leave no registers for more.
  static constexpr int kRun = kSlices * kDim > 128 ? kKeys / 2 : kKeys;
  using Scores = float[kSlices][kRun / 8][4];

  float sums[kSlices][kDim / 8][4] = {};
  float peaks[kSlices][2];
  float totals[kSlices][2] = {};  ///< of this thread's columns alone

  __device__ WarpRows() {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) peaks[i / 2][i % 2] = -INFINITY;
  }

  static __device__ int top(int slice) { return (threadIdx.x / 32 * kSlices + slice) * 16; }
  static __device__ int row(int slice, int half) { return top(slice) + threadIdx.x % 32 / 4 + 8 * half; }

  static __device__ void score(Queries queries, Keys keys, int first, Scores& scores) {
#pragma unroll
    for (int column = 0; column < kDim; column += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) queries.read(top(slice), column, a[slice]);
#pragma unroll
      for (int group = 0; group < kRun / 8; group += 2) {
        uint32_t b[4];
        keys.read(first + 8 * group, column, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(scores[slice][group], a[slice], b[0], b[2]);
          device::mma_sync<T>(scores[slice][group + 1], a[slice], b[1], b[3]);
        }
      }
    }
  }

  static __device__ void hide(const uint64_t* masks, int first, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const uint64_t own = masks[row(i / 2, i % 2)] >> (first + threadIdx.x % 4 * 2);
#pragma unroll
      for (int j = 0; j < kRun / 4; ++j) {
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
      for (int j = 0; j < kRun / 4; ++j) peak = fmaxf(peak, scores[slice][j / 2][2 * half + j % 2]);
      peak = across_quad(peak, [](float a, float b) { return fmaxf(a, b); });
      const float base = peak == -INFINITY ? 0 : peak;  // of a row that has met no key yet
      const float decay = device::quick_exp2((peaks[slice][half] - base) * scale_log2);
      peaks[slice][half] = peak;
      totals[slice][half] *= decay;
#pragma unroll
      for (int j = 0; j < kDim / 4; ++j) sums[slice][j / 2][2 * half + j % 2] *= decay;
#pragma unroll
      for (int j = 0; j < kRun / 4; ++j) {
        float& score = scores[slice][j / 2][2 * half + j % 2];
        score = device::quick_exp2((score - base) * scale_log2);
        totals[slice][half] += score;
      }
    }
  }

  /// Two groups of sums lie in a thread just as one MMA's first operand must.
  __device__ void add_values(const Scores& weights, Keys values, int first) {
#pragma unroll
    for (int key = 0; key < kRun; key += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int i = 0; i < 4 * kSlices; ++i) {
        const float* pair = weights[i / 4][key / 8 + i / 2 % 2] + i % 2 * 2;
        a[i / 4][i % 4] = device::pack<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int group = 0; group < kDim / 8; group += 2) {
        uint32_t b[4];
        values.read_transposed(first + key, 8 * group, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(sums[slice][group], a[slice], b[0], b[1]);
          device::mma_sync<T>(sums[slice][group + 1], a[slice], b[2], b[3]);
        }
      }
    }
  }

  /// Takes in one tile of keys and values, but for the runs of it that none of the warp's queries see.
  __device__ void attend(Queries queries, Keys keys, Keys values, const uint64_t* masks, float scale_log2) {
    constexpr uint64_t kWholeRun = ~uint64_t{0} >> (kKeys - kRun);
    const uint64_t one_row = masks[top(0) + threadIdx.x % (16 * kSlices)];
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kRun) {
      const uint64_t seen = one_row >> first & kWholeRun;
      if (!__any_sync(~0u, seen != 0)) continue;
      Scores scores = {};
      score(queries, keys, first, scores);
      if (__any_sync(~0u, seen != kWholeRun)) hide(masks, first, scores);
      weigh(scores, scale_log2);
      add_values(scores, values, first);
    }
  }

  /// By way of the warp's own rows of the queries, so that memory gets whole chunks.
  __device__ void store(Queries staging, const Dense& out, int64_t first_row, const Attention& call) const {
    const int lane = threadIdx.x % 32;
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
  const auto operand = [&](int stage, int which) {
    return typename Rows::Keys{shared + Rows::Queries::kBytes + (2 * stage + which) * Rows::Keys::kBytes};
  };
  // A head's bands run together, so that L2 holds its keys and values.
  const int64_t head = blockIdx.x / tiles.band_count;
  const Dense k = call.matrix<T>(call.k, head);
  const Dense v = call.matrix<T>(call.v, head);
  const auto copy = [](auto tile, const Dense& from, int64_t first, int64_t rows, int64_t columns) {
    tile.template fetch<kThreads>(&from.at<uint16_t>(first, 0), from.row_stride, rows - first, columns);
  };
  const auto scale_log2 = static_cast<float>(call.scale * M_LOG2E);
  device::await_previous_kernel();

  const int band = tiles.longest_first[blockIdx.x % tiles.band_count];
  const int64_t first_row = int64_t{band} * Rows::kHeight;
  const int first_tile = tiles.offsets[band];
  copy(queries, call.matrix<T>(call.q, head), first_row, call.queries, call.depth);
  Rows rows;
  const auto fetch = [&](int step, int stage) {
    const int left = tiles.lefts[first_tile + step];
    copy(operand(stage, 0), k, left, call.keys, call.depth);
    copy(operand(stage, 1), v, left, call.keys, call.width);
  };
  const auto use = [&](int step, int stage) {
    const uint64_t* masks = tiles.masks + int64_t{first_tile + step} * Rows::kHeight;
    rows.attend(queries, operand(stage, 0), operand(stage, 1), masks, scale_log2);
  };
  device::run_stages<kStages>(tiles.offsets[band + 1] - first_tile, fetch, use);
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
    const int shared_bytes = (cut_.height + kStages * 2 * kKeys) * dim_ * 2;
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
