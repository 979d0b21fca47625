#include "pack.h"

#include <algorithm>
#include <utility>

#include "copy.h"

namespace opsmith {
namespace {

int64_t tile_count(const Matrix& x, BatchIndex copies) {
  return ceil_div(x.rows, TileCopy::kTile) * ceil_div(x.columns, TileCopy::kTile) * copies.outer *
         copies.inner;
}

}  // namespace

bool has_aligned_rows(const Matrix& x, int alignment) {
  return x.row_major() && x.row_alignment() >= alignment &&
         std::ranges::none_of(x.batch_strides, [](int64_t stride) { return stride < 0; });
}

Packing::Packing(const Matrix& operand, const Dims& batch, Rule rule) : matrix_(operand), split_(rule.split) {
  by_rows_ =
      rule.need == Need::either ? prefers_rows(operand) || !operand.column_major() : rule.need == Need::rows;
  source_ = by_rows_ ? operand : operand.transposed();
  const int size = size_of(operand.dtype);
  const bool ragged = rule.whole_chunks && source_.columns * size % rule.alignment != 0;
  copied_ = operand && source_.rows * source_.columns > 0 &&
            (split_ || ragged || !has_aligned_rows(source_, rule.alignment));
  if (!copied_) return;
  require(size <= 8, operand.argument, " has strides [", operand.row_stride, ",", operand.column_stride,
          "], and ", operand.dtype, " isn't copied");

  Matrix copy = source_;
  if (split_) copy.columns = 2 * round_up(copy.columns, TileCopy::kTile);
  copy.alignment = kMaxAlignment;
  copy.column_stride = 1;
  // Long rows start on a cache line, which is how TMA reads them.
  copy.row_stride = round_up(copy.columns, (copy.columns * size >= 512 ? 128 : 16) / size);
  int64_t stride = copy.rows * copy.row_stride;
  for (int i = batch.size() - 1; i >= 0; --i) {
    if (copy.batch_strides[i] == 0) continue;  // a shared matrix is copied once
    (i == batch.size() - 1 ? copies_.inner : copies_.outer) = batch[i];
    copy.batch_strides[i] = stride;
    stride *= batch[i];
  }
  matrix_ = by_rows_ ? copy : copy.transposed();
  require(tile_count(source_, copies_) <= INT32_MAX, operand.argument, " is too large to copy");
}

int64_t Packing::copy_bytes() const {
  const int64_t leading = by_rows_ ? matrix_.row_stride : matrix_.column_stride;
  return copied_ ? source_.rows * leading * copies_.outer * copies_.inner * size_of(source_.dtype) : 0;
}

double Packing::traffic() const { return static_cast<double>(copy_bytes()) * (split_ ? 1.5 : 2); }

void Packing::reserve(Planner& planner) {
  if (!copied_) return;
  copy_ = planner.reserve(copy_bytes());
  if (split_) {
    planner.note("copies ", source_.argument, ", split into high and low parts");
  } else {
    planner.note("copies ", source_.argument, " to align its ", by_rows_ ? "rows" : "columns",
                 ": their length is ", source_.columns, ", their stride ", source_.row_stride,
                 ", the step along them ", source_.column_stride, ", and the first is aligned to ",
                 source_.alignment, " bytes");
  }
}

TileCopy Packing::copy_for(const Context& context, MatrixView& view) const {
  if (!copied_) return {};
  const Dims& strides = matrix_.batch_strides;
  const MatrixView copy{context.scratch(copy_),
                        view.dtype,
                        matrix_.row_stride,
                        matrix_.column_stride,
                        {strides.size() > 1 ? strides[-2] : 0, matrix_.batch_stride()}};
  const MatrixView from = std::exchange(view, copy);
  return {.from = from.data,
          .to = copy.data,
          .batch = {{copies_.outer, copies_.inner},
                    {{copy.batch_strides.outer, copy.batch_strides.inner},
                     {from.batch_strides.outer, from.batch_strides.inner}}},
          .rows = source_.rows,
          .columns = source_.columns,
          .from_row_stride = by_rows_ ? from.row_stride : from.column_stride,
          .from_column_stride = by_rows_ ? from.column_stride : from.row_stride,
          .to_row_stride = by_rows_ ? copy.row_stride : copy.column_stride};
}

void Packing::run(const Context& context, MatrixView& view) const {
  MatrixView none;
  run_with(context, view, Packing(), none);
}

void Packing::run_with(const Context& context, MatrixView& view, const Packing& other,
                       MatrixView& other_view) const {
  if (!copied_ && !other.copied_) return;
  copy_tiles(context, size_of(view.dtype), copy_for(context, view), other.copy_for(context, other_view));
}

}  // namespace opsmith
