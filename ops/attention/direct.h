// Softmax and attention by their definitions, a row at a time, for the host and the GPU.
#pragma once

#include "opsmith/kernel.h"
#include "opsmith/sparse/arguments.h"
#include "opsmith/sparse/product.h"

namespace opsmith::sparse {

/// Probabilities are positive and often equal, so rounding errors in a float32 row sum wouldn't cancel.
using RowSum = double;

struct DirectSoftmax {
  explicit DirectSoftmax(const Call& call)
      : in{call["A_values"].data, call["A_values"].strides[0]},
        out{call["out"].data, call["out"].strides[0]},
        indptr(call.prepared<Pattern>("A").indptr().as<int32_t>()),
        rows(call.prepared<Pattern>("A").rows()) {}

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    using A = Accumulator<T>;
    const auto value = [&](int64_t at) { return static_cast<A>(in.at<T>(at, 0)); };
    const auto larger = [](A a, A b) { return a > b ? a : b; };
    const int64_t first = int64_t{indptr[row]} + lanes.index;
    const int64_t end = indptr[row + 1];
    A row_max = -INFINITY;
    for (int64_t at = first; at < end; at += Lanes::kSize) row_max = larger(value(at), row_max);
    row_max = lanes.reduce(row_max, larger);
    if (row_max == -INFINITY) row_max = 0;  // a fully masked row then sums to 0, and not to NaN

    RowSum partial_sum = 0;
    for (int64_t at = first; at < end; at += Lanes::kSize) partial_sum += std::exp(value(at) - row_max);
    const auto row_sum = static_cast<A>(lanes.sum(partial_sum));
    for (int64_t at = first; at < end; at += Lanes::kSize)
      out.at<T>(at, 0) = static_cast<T>(row_sum == 0 ? 0 : std::exp(value(at) - row_max) / row_sum);
  }

  Dense in;
  Dense out;
  const int32_t* indptr;
  int64_t rows;
};

/// A tensor of [batch, heads, length, dim].
struct Heads {
  static Heads of(const TensorView& view) {
    return {view.data, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
  }

  void* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

/// One call of attention.
struct Attention {
  explicit Attention(const Call& call);

  /// One head's matrix. Heads are numbered through the whole batch.
  template <class T>
  OPSMITH_HOST_DEVICE Dense matrix(const Heads& x, int64_t head) const {
    return {static_cast<T*>(x.data) + head / heads * x.batch_stride + head % heads * x.head_stride,
            x.row_stride, x.column_stride};
  }

  /// A query with no keys gives zeros. One whose scores are all -inf gives NaN, as a dense softmax does.
  OPSMITH_HOST_DEVICE bool sees_no_key(int64_t query) const { return indptr[query] == indptr[query + 1]; }

  Heads q, k, v, out;
  const int32_t* indptr;  ///< of the mask
  int64_t heads, all_heads, queries, keys;
  int64_t head_dim;   ///< of q and k
  int64_t value_dim;  ///< of v and the output
  double scale;
};

struct DirectAttention : Attention {
  explicit DirectAttention(const Call& call)
      : Attention(call),
        indices(call.prepared<Pattern>("mask").indices().as<int32_t>()),
        rows(all_heads * queries) {}

  /// Uses an online softmax: the accumulators are rescaled whenever the row max grows.
  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    using A = Accumulator<T>;
    constexpr int kFeaturesAtOnce = 128;
    constexpr int kHeld = kFeaturesAtOnce / Lanes::kSize;
    const int64_t head = row / queries;
    const int64_t query = row % queries;
    const Dense qs = matrix<T>(q, head), ks = matrix<T>(k, head), vs = matrix<T>(v, head);
    for (int64_t left = 0; left < value_dim; left += kFeaturesAtOnce) {
      const auto feature = [&](int i) { return left + i * Lanes::kSize + lanes.index; };
      A acc[kHeld] = {};
      A row_max = -INFINITY;
      RowSum row_sum = 0;
      for (int32_t at = indptr[query]; at < indptr[query + 1]; ++at) {
        A dot = 0;
        for (int64_t i = lanes.index; i < head_dim; i += Lanes::kSize)
          dot += static_cast<A>(qs.at<T>(query, i)) * static_cast<A>(ks.at<T>(indices[at], i));
        const A score = lanes.sum(dot) * static_cast<A>(scale);
        const A rescale = score > row_max ? std::exp(row_max - score) : 1;
        row_max = score > row_max ? score : row_max;
        const A prob = score == -INFINITY ? 0 : std::exp(score - row_max);  // NaN for a score of +inf
        row_sum = row_sum * rescale + prob;
        for (int i = 0; i < kHeld && feature(i) < value_dim; ++i)
          acc[i] = acc[i] * rescale + prob * static_cast<A>(vs.at<T>(indices[at], feature(i)));
      }
      for (int i = 0; i < kHeld && feature(i) < value_dim; ++i)
        matrix<T>(out, head).template at<T>(query, feature(i)) =
            static_cast<T>(sees_no_key(query) ? 0 : acc[i] / static_cast<A>(row_sum));
    }
  }

  const int32_t* indices;
  int64_t rows;
};

}  // namespace opsmith::sparse
