#include "grouped.h"

#include <algorithm>

namespace opsmith::grouped {
namespace {

constexpr int64_t kLargestSize = 1 << 30;

int64_t offset_of(int64_t slice, const Dims& batch, const Dims& strides) {
  int64_t offset = 0;
  for (int i = batch.size() - 1; i >= 0; slice /= batch[i--]) offset += slice % batch[i] * strides[i];
  return offset;
}

Dims with_matrix(Dims batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

}  // namespace

Grouped::Grouped(const Problem& problem)
    : has_offsets(problem.has("offsets")),
      splits_terms(has_offsets && problem["b"].rank() == 2),
      gathers(problem.has("rows")),
      scaled(problem.has("scale_a")),
      groups(has_offsets ? problem["offsets"].shape[0] : 1),
      k(problem["a"].shape[-1]),
      activation(activation_of(problem)) {
  const char* result = problem.has("out") ? "out" : "values";
  const Dims& shape = problem[result].shape;
  m = shape[-2];
  n = shape[-1];
  if (!has_offsets) batch_ = shape.drop_last(2);

  const auto matrix = [&](const char* name, int64_t rows, int64_t columns) -> Matrix {
    if (!problem.has(name)) return {};
    const Layout& x = problem[name];
    const Dims strides = x.broadcast_strides(with_matrix(has_offsets ? Dims{groups} : batch_, rows, columns));
    // Each slice must be as aligned as the first.
    int64_t bits = x.alignment;
    for (int i = 0; i < batch_.size(); ++i) bits |= batch_[i] > 1 ? strides[i] * size_of(x.dtype) : 0;
    return {name,        x.dtype,     static_cast<int>(bits & -bits), rows, columns,
            strides[-2], strides[-1], {groups > 1 ? strides[0] : 0}};
  };
  a = matrix("a", problem["a"].shape[-2], k);
  b = matrix("b", k, n);
  up = matrix("up", k, n);
  bias = matrix("bias", m, n);
  out = matrix(result, m, n);
  if (!scaled) return;
  scale_a = ScaleLayout(problem["scale_a"], "scale_a", shape, -2, k);
  scale_b = has_offsets ? scale_of_groups(problem["scale_b"], groups, n, k)
                        : ScaleLayout(problem["scale_b"], "scale_b", shape, -1, k);
}

void Grouped::require_tiles() const {
  require(m > 0 && n > 0 && k > 0 && groups > 0 && a.rows > 0, "a matrix is empty");
  require(std::max({m, n, k, groups, a.rows}) < kLargestSize, "a size is over 2^30");
}

void Grouped::require_groups_or_blocks() const {
  require(has_offsets || in_blocks(), "it is for scales by blocks");
}

GroupedCall Grouped::bind(const Call& call, int64_t slice) const {
  const auto view = [&](const Matrix& x) -> MatrixView {
    if (!x) return {};
    const TensorView& tensor = call[x.argument];
    const int64_t offset =
        slice ? offset_of(slice, batch_, tensor.broadcast_strides(with_matrix(batch_, x.rows, x.columns)))
              : 0;
    return {tensor.as<char>() + offset * size_of(x.dtype),
            x.dtype,
            x.row_stride,
            x.column_stride,
            {0, x.batch_stride()}};
  };
  const auto scale = [&](const char* name, const ScaleLayout& x) -> Scale {
    if (!scaled) return {};
    const bool by_group = groups > 1 && x.batch_strides.size() > 0;
    return {call[name].as<float>() + offset_of(slice, batch_, x.batch_strides),
            by_group ? x.batch_strides[0] : 0, x.stride, x.term_stride, x.width > 1 ? 7 : 0};
  };
  static_assert(kScaleBlock == 1 << 7);
  GroupedCall bound{.gemm = {.m = m,
                             .n = n,
                             .k = k,
                             .a = view(a),
                             .b = view(b),
                             .up = view(up),
                             .addend = view(bias),
                             .out = view(out),
                             .activation = activation,
                             .gated = bool{up}},
                    .offsets = {.limit = ragged()},
                    .scale_a = scale("scale_a", scale_a),
                    .scale_b = scale("scale_b", scale_b),
                    .splits_terms = splits_terms};
  if (has_offsets)
    bound.offsets = {call["offsets"].as<int32_t>(), call["offsets"].strides[0], groups, ragged(), true};
  if (gathers) bound.gather = {call["rows"].as<int32_t>(), call["rows"].strides[0], a.rows};
  return bound;
}

}  // namespace opsmith::grouped
