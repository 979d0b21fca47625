// Block-sparse FlashAttention for Ampere and later. A block holds one row block of Q, and streams past it the
// K and V tiles in which the mask has entries.
#include "../online_softmax.cuh"
#include "../tiled.h"
#include "opsmith/cuda/launch.h"

namespace opsmith::sparse {
namespace {

constexpr int kThreads = 128;
constexpr int kStages = 2;

/// The keys in one softmax step. It is half a tile if the accumulators leave no registers for more.
constexpr int step_n_for(int dim, int slices) { return slices * dim > 128 ? kBlockN / 2 : kBlockN; }

template <class T, int kHeadDim, int kSlices, int kStepN = step_n_for(kHeadDim, kSlices)>
struct WarpAttention : OnlineSoftmax<T, kHeadDim, kSlices, kStepN> {
  using Base = OnlineSoftmax<T, kHeadDim, kSlices, kStepN>;
  using Base::slice_row, Base::acc_o;
  using typename Base::Scores;
  static constexpr int kHeight = 4 * 16 * kSlices;
  using Queries = device::SharedTile<kHeight, kHeadDim>;
  using Keys = device::SharedTile<kBlockN, kHeadDim>;

  static __device__ void gemm_qk(Queries queries, Keys keys, int first, Scores& scores) {
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) queries.ldmatrix(slice_row(slice), column, a[slice]);
#pragma unroll
      for (int group = 0; group < kStepN / 8; group += 2) {
        uint32_t b[4];
        keys.ldmatrix(first + 8 * group, column, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(scores[slice][group], a[slice], b[0], b[2]);
          device::mma_sync<T>(scores[slice][group + 1], a[slice], b[1], b[3]);
        }
      }
    }
  }

  __device__ void gemm_pv(const Scores& probs, Keys values, int first) {
#pragma unroll
    for (int key = 0; key < kStepN; key += 16) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) Base::to_a_fragment(probs, slice, key, a[slice]);
#pragma unroll
      for (int group = 0; group < kHeadDim / 8; group += 2) {
        uint32_t b[4];
        values.ldmatrix_trans(first + key, 8 * group, b);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          device::mma_sync<T>(acc_o[slice][group], a[slice], b[0], b[1]);
          device::mma_sync<T>(acc_o[slice][group + 1], a[slice], b[2], b[3]);
        }
      }
    }
  }

  /// Processes one KV tile, skipping the steps that are fully masked for this warp.
  __device__ void attend(Queries queries, Keys keys, Keys values, const uint64_t* masks, float scale_log2) {
    constexpr uint64_t kAllKeys = ~uint64_t{0} >> (kBlockN - kStepN);
    const uint64_t one_row = masks[slice_row(0) + threadIdx.x % (16 * kSlices)];
#pragma unroll 1
    for (int first = 0; first < kBlockN; first += kStepN) {
      const uint64_t seen = one_row >> first & kAllKeys;
      if (!__any_sync(~0u, seen != 0)) continue;
      Scores scores = {};
      gemm_qk(queries, keys, first, scores);
      if (__any_sync(~0u, seen != kAllKeys)) Base::apply_mask(masks, first, scores);
      Base::update(scores, scale_log2);
      Base::rescale();
      gemm_pv(scores, values, first);
    }
  }
};

template <class T, int kHeadDim, int kSlices>
__global__ __launch_bounds__(kThreads, 2) void attend(const __grid_constant__ Attention call,
                                                      const __grid_constant__ TilesView tiles) {
  using Softmax = WarpAttention<T, kHeadDim, kSlices>;
  extern __shared__ __align__(128) char shared[];
  const typename Softmax::Queries queries{shared};
  const auto operand = [&](int stage, int which) {
    return typename Softmax::Keys{shared + Softmax::Queries::kBytes +
                                  (2 * stage + which) * Softmax::Keys::kBytes};
  };
  // A head's row blocks run together, so that L2 holds its keys and values.
  const int64_t head = blockIdx.x / tiles.row_block_count;
  const Dense k = call.matrix<T>(call.k, head);
  const Dense v = call.matrix<T>(call.v, head);
  const auto copy = [](auto tile, const Dense& from, int64_t first, int64_t rows, int64_t columns) {
    tile.template load_async<kThreads>(&from.at<uint16_t>(first, 0), from.row_stride, rows - first, columns);
  };
  const auto scale_log2 = static_cast<float>(call.scale * M_LOG2E);
  device::pdl_wait();

  const int row_block = tiles.longest_first[blockIdx.x % tiles.row_block_count];
  const int64_t first_row = int64_t{row_block} * Softmax::kHeight;
  const int first_tile = tiles.offsets[row_block];
  copy(queries, call.matrix<T>(call.q, head), first_row, call.queries, call.head_dim);
  Softmax rows;
  const auto fetch = [&](int step, int stage) {
    const int first_column = tiles.column_offsets[first_tile + step];
    copy(operand(stage, 0), k, first_column, call.keys, call.head_dim);
    copy(operand(stage, 1), v, first_column, call.keys, call.value_dim);
  };
  const auto use = [&](int step, int stage) {
    const uint64_t* masks = tiles.masks + int64_t{first_tile + step} * Softmax::kHeight;
    rows.attend(queries, operand(stage, 0), operand(stage, 1), masks, scale_log2);
  };
  device::multistage_mainloop<kStages>(tiles.offsets[row_block + 1] - first_tile, fetch, use);
  rows.store(queries, call.matrix<T>(call.out, head), first_row, call);
}

class AttentionByTiles : public TiledAttention {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require_tiled(problem);
    for (const int height : {128, 64})
      offers.add({{"height", height}},
                 tiled_seconds(problem, offers.context(), height, height == 128 ? 330e12 : 280e12));
  }

  AttentionByTiles(const Problem& problem, Planner& planner)
      : TiledAttention(problem, planner, {planner.config()["height"] == 128 ? 128 : 64, kBlockN}) {
    kernel_ = visit_half(problem["q"].dtype, [&]<class T>(T) {
      if (tiling_.height == 128) return head_dim_ == 64 ? attend<T, 64, 2> : attend<T, kMaxHeadDim, 2>;
      return head_dim_ == 64 ? attend<T, 64, 1> : attend<T, kMaxHeadDim, 1>;
    });

    device::allow_full_shared_memory(planner.context(), kernel_);
  }

  void run(const Context& context, const Call& call) const override {
    const Attention attention(call);
    const TilesView& view = tiles(context, call);
    const int shared_bytes = (tiling_.height + kStages * 2 * kBlockN) * head_dim_ * 2;
    device::launch(context, {attention.all_heads * view.row_block_count, kThreads, shared_bytes}, kernel_,
                   attention, view);
  }

 private:
  void (*kernel_)(Attention, TilesView);
};

const KernelOf<AttentionByTiles> kernel({.name = "cute.tiles", .operators = "sparse_attention"});

}  // namespace
}  // namespace opsmith::sparse
