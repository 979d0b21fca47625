// The scales of a product of 8-bit matrices.
#pragma once

#include "opsmith/operator.h"

namespace opsmith {

/// A block scale covers this many terms, and in `scale_b` it may cover as many columns.
inline constexpr int kScaleBlock = 128;

/// Where the value for a row of `a` or a column of `b` lies, for each block of terms.
struct ScaleLayout {
  ScaleLayout() = default;
  /// Throws unless the scale suits a result of shape `out`. `axis` is -2 for rows, and -1 for columns.
  ScaleLayout(const Layout& scale, const char* name, const Dims& out, int axis, int64_t terms) {
    expect<WrongType>(scale.dtype == DType::float32, name, " has dtype ", scale.dtype,
                      ", but must be float32");
    const int other = axis == -1 ? -2 : -1;
    Dims plain = out;
    plain[other] = 1;
    Dims blocks = out;
    blocks[other] = ceil_div(terms, kScaleBlock);
    if (axis == -1) blocks[axis] = ceil_div(out[axis], kScaleBlock);

    Dims meant = plain;
    if (scale.rank() > 1) {
      by_terms = scale.shape[other] != 1;
      if (by_terms) meant[other] = blocks[other];
      if (scale.shape[axis] != 1 && scale.shape[axis] != out[axis]) meant[axis] = blocks[axis];
      width = meant[axis] == out[axis] ? 1 : kScaleBlock;
    }
    expect(scale.expands_to(scale.rank() == 1 ? Dims{out[axis]} : meant), name, " has shape ", scale.shape,
           ", but must have one element, shape [", out[axis], "], or a shape that broadcasts to ", plain,
           ", or to ", blocks, " for blocks of ", kScaleBlock);
    const Dims strides = scale.rank() == 1 ? Layout(scale.dtype, scale.device, {}).broadcast_strides(meant)
                                           : scale.broadcast_strides(meant);
    batch_strides = strides.drop_last(2);
    stride = scale.numel() <= 1 ? 0 : scale.rank() == 1 ? scale.strides[0] : strides[axis];
    term_stride = by_terms ? strides[other] : 0;
  }

  bool in_blocks() const { return by_terms || width > 1; }

  Dims batch_strides;
  int64_t stride = 0;
  int64_t term_stride = 0;
  int width = 1;          ///< the rows or columns that share a value
  bool by_terms = false;  ///< whether each block of terms has its own
};

/// A grouped product's `scale_b` starts with the group, even if it has fewer than three dimensions.
inline ScaleLayout scale_of_groups(Layout scale, int64_t groups, int64_t columns, int64_t terms) {
  if (scale.rank() == 1 || scale.rank() == 2) {
    const bool by_columns = scale.rank() == 2;
    expect(scale.expands_to(by_columns ? Dims{groups, columns} : Dims{groups}), "scale_b has shape ",
           scale.shape, ", but must have shape [", groups, "], [", groups, ",", columns, "], or [", groups,
           ",", ceil_div(terms, kScaleBlock), ",", ceil_div(columns, kScaleBlock), "] for blocks of ",
           kScaleBlock);
    scale = Layout(scale.dtype, scale.device, {scale.shape[0], 1, by_columns ? scale.shape[1] : 1},
                   {scale.strides[0], 0, scale.strides[-1]});
  }
  return {scale, "scale_b", {groups, 1, columns}, -1, terms};
}

inline void expect_8bit_pair(const Layout& a, const Layout& b) {
  const bool both_int8 = a.dtype == DType::int8 && b.dtype == DType::int8;
  expect<WrongType>(both_int8 || (is_fp8(a.dtype) && is_fp8(b.dtype)), "a has dtype ", a.dtype,
                    " and b has dtype ", b.dtype, ", but both must be fp8 or both int8");
}

inline DType dtype_of_scaled(const Problem& problem) {
  const DType out = problem.dtype("out_dtype", DType::bfloat16);
  expect<WrongType>(is_half(out) || out == DType::float32, "out_dtype is ", out,
                    ", but must be bfloat16, float16 or float32");
  return out;
}

}  // namespace opsmith
