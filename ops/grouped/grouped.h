// A grouped product, whose groups are runs of a's rows, or runs of the terms that are summed.
#pragma once

#include "opsmith/gemm.h"

namespace opsmith::grouped {

inline constexpr const char* kOperators = "grouped_matmul _grouped_sums";

/// The ends of the groups. An end counts as at least the one before it, and at most `limit`.
struct Offsets {
  const int32_t* ends;
  int64_t stride;
  int64_t groups;
  int64_t limit;

  OPSMITH_HOST_DEVICE int64_t operator[](int64_t group) const {
    const int64_t end = ends[group * stride];
    return end < 0 ? 0 : end > limit ? limit : end;
  }
};

struct Grouped {
  explicit Grouped(const Problem& problem)
      : splits_terms(problem["b"].rank() == 2),
        groups(problem["offsets"].shape[0]),
        a(matrix(problem, "a")),
        b(matrix(problem, "b")),
        out(matrix(problem, "out")) {}

  /// The size that the groups share out.
  int64_t ragged() const { return splits_terms ? a.columns : a.rows; }

  /// The inner batch index of `b` or of `out` is the group.
  GemmCall bind(const Call& call) const {
    const auto view = [&](const Matrix& x) {
      return MatrixView{call[x.argument].data, x.dtype, x.row_stride, x.column_stride, {0, x.batch_stride()}};
    };
    return {.m = a.rows, .n = b.columns, .k = a.columns, .a = view(a), .b = view(b), .out = view(out)};
  }
  Offsets offsets(const Call& call) const {
    return {call["offsets"].as<int32_t>(), call["offsets"].strides[0], groups, ragged()};
  }

  bool splits_terms;
  int64_t groups;
  Matrix a, b, out;

 private:
  static Matrix matrix(const Problem& problem, const char* name) {
    const Layout& x = problem[name];
    const int64_t batch_stride = x.rank() == 3 && x.shape[0] > 1 ? x.strides[0] : 0;
    return {name,        x.dtype,       x.alignment,   x.shape[-2],
            x.shape[-1], x.strides[-2], x.strides[-1], {batch_stride}};
  }
};

}  // namespace opsmith::grouped
