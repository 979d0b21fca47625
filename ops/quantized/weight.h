// A quantised tensor as a plain value that a device kernel can take.
#pragma once

#include "../common/encoder.h"
#include "../common/quantized.h"
#include "opsmith/device/fast_divmod.h"
#include "opsmith/device/gemm_call.h"

namespace opsmith::quantized {

inline constexpr QuantizedNames kNames{"values", "scales", "zeros", "block", "shifts"};

inline Format format_of(DType values) {
  return values == DType::int32           ? Format::int4
         : values == DType::int8          ? Format::int8
         : values == DType::float8_e4m3fn ? Format::e4m3
                                          : Format::e5m2;
}

/// Where an int4 code lies in its tile. A lane's word holds its part of two steps of a tensor core's A
/// operand, with each pair of adjacent columns 16 bits apart.
struct Nibble {
  OPSMITH_HOST_DEVICE Nibble(int row, int column)
      : lane(row % kPackedRows * 4 + column / 2 % 4),
        word(column / 32 % 4),
        shift(column / 8 % 4 * 4 + column % 2 * 16) {}
  int lane, word, shift;
};

/// One matrix of the tensor, or with a group as the inner batch index, one for each group.
struct Weight {
  Weight() = default;
  explicit Weight(const Call& call) {
    const Dims& shape = call.integers("shape");
    const auto view = [&](const char* name, int last) -> MatrixView {
      if (!call.has(name)) return {};
      const TensorView& x = call[name];
      return {
          x.data, x.dtype, x.strides[last - 1], x.strides[last], {0, shape.size() > 2 ? x.strides[0] : 0}};
    };
    const TensorView& codes = call["values"];
    format = format_of(codes.dtype);
    values = view("values", format == Format::int4 ? -3 : -1);
    lane_stride = codes.strides[-2];
    word_stride = codes.strides[-1];
    scales = view("scales", -1);
    zeros = view("zeros", -1);
    shifts = view("shifts", -1);
    const Block block(call, "block", shape);
    block_rows = device::FastDivmod(block.rows);
    block_columns = device::FastDivmod(block.columns);
    rows = static_cast<int>(shape[-2]);
    columns = static_cast<int>(shape[-1]);
  }

  OPSMITH_HOST_DEVICE int usual_zero() const { return format == Format::int4 ? 8 : 0; }

  OPSMITH_HOST_DEVICE float code(int64_t matrix, int row, int column) const {
    if (format == Format::int4) {
      const Nibble at(row, column);
      const int64_t word = values.offset({}, row / kPackedRows, column / kPackedColumns) +
                           at.lane * lane_stride + at.word * word_stride;
      return static_cast<float>(static_cast<const uint32_t*>(values.data)[matrix + word] >> at.shift & 15);
    }
    const int64_t offset = matrix + values.offset({}, row, column);
    return format == Format::int8 ? static_cast<const int8_t*>(values.data)[offset]
                                  : load_as<float>(values.data, values.dtype, offset);
  }

  /// The offsets of one matrix in each of the parts.
  using Starts = int64_t[4];

  /// Gives the elements from `column` on, and zeros past the row's end.
  template <class A, int kCount>
  OPSMITH_HOST_DEVICE void load(const Starts& starts, int row, int column, A (&to)[kCount]) const {
    const uint32_t block_row = block_rows.divmod(row).quotient;
    A scale = 0, zero = 0, shift = 0;
    for (int i = 0; i < kCount; ++i) {
      to[i] = 0;
      if (column + i >= columns) continue;
      const auto [block, place] = block_columns.divmod(column + i);
      if (i == 0 || place == 0) {
        const auto part = [&](const MatrixView& x, int which) {
          return starts[which] + x.offset({}, block_row, block);
        };
        scale = load_as<float>(scales.data, scales.dtype, part(scales, 1));
        zero = zeros.data ? static_cast<const int8_t*>(zeros.data)[part(zeros, 2)] : usual_zero();
        shift = shifts.data ? load_as<float>(shifts.data, shifts.dtype, part(shifts, 3)) : 0;
      }
      to[i] = (code(starts[0], row, column + i) - zero) * scale + shift;
    }
  }

  template <class A, int kCount>
  OPSMITH_HOST_DEVICE void load_of_group(int64_t group, int row, int column, A (&to)[kCount]) const {
    const BatchIndex at{0, group};
    load({values.offset(at), scales.offset(at), zeros.offset(at), shifts.offset(at)}, row, column, to);
  }

  MatrixView values;  ///< for int4, its elements are the tiles
  MatrixView scales, zeros, shifts;
  int64_t lane_stride = 0, word_stride = 0;
  device::FastDivmod block_rows, block_columns;
  int rows = 0, columns = 0;
  Format format = Format::int4;
};

}  // namespace opsmith::quantized
