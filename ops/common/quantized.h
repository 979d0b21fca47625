// The shapes of a quantised tensor's parts. docs/matmul.md describes them.
#pragma once

#include <algorithm>

#include "opsmith/operator.h"

namespace opsmith {

/// int4 codes are packed in tiles of 8 rows by 128 columns, each of 32 × 4 words.
inline constexpr int kPackedRows = 8;
inline constexpr int kPackedColumns = 128;
inline constexpr int kPackedWords = kPackedRows * kPackedColumns / 8;

inline Dims packed_shape(const Dims& shape) {
  Dims packed = shape.drop_last(2);
  for (const int64_t size :
       {ceil_div(shape[-2], kPackedRows), ceil_div(shape[-1], kPackedColumns), int64_t{32}, int64_t{4}})
    packed.push_back(size);
  return packed;
}

/// The rows and columns that share a scale. In an argument, 0 stands for the whole dimension.
struct Block {
  Block(const Arguments& arguments, const char* name, const Dims& shape) {
    const Dims& given = arguments.integers(name);
    expect(given.size() == 2 && given[0] >= 0 && given[1] >= 0, name, " is ", given,
           ", but must be two sizes, of rows and of columns");
    const auto within = [](int64_t wanted, int64_t size) {
      return std::max<int64_t>(wanted == 0 ? size : std::min(wanted, size), 1);
    };
    rows = within(given[0], shape[-2]);
    columns = within(given[1], shape[-1]);
  }

  Dims counts_in(Dims shape) const {
    shape[-2] = ceil_div(shape[-2], rows);
    shape[-1] = ceil_div(shape[-1], columns);
    return shape;
  }

  int64_t rows, columns;
};

inline Parameter block_parameter(const char* name) { return integers(name).defaults_to(Dims{1, 128}); }

/// The parameters that hold one quantised tensor.
struct QuantizedNames {
  const char *values, *scales, *zeros, *block;
  const char* shifts = "";
};

/// Throws unless the parts stand for a tensor of this shape.
inline void expect_quantized(const Problem& problem, const QuantizedNames& names, const Dims& shape) {
  expect(shape.size() >= 2 && std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }) &&
             std::max(shape[-2], shape[-1]) < (1 << 30),
         "a quantised tensor can't have shape ", shape,
         ": it needs rows and columns, fewer than 2^30 of each");
  const Layout& values = problem[names.values];
  const bool is_packed = values.dtype == DType::int32;
  expect<WrongType>(is_packed || values.dtype == DType::int8 || is_fp8(values.dtype), names.values,
                    " has dtype ", values.dtype, ", but must be int8, fp8, or int32 that holds int4");
  const Dims wanted = is_packed ? packed_shape(shape) : shape;
  expect(values.shape == wanted, names.values, " has shape ", values.shape, ", but must have shape ", wanted,
         is_packed ? Text(" to hold int4 of shape ", shape) : Text());
  const Block block(problem, names.block, shape);
  for (const char* name : {names.scales, names.zeros, names.shifts}) {
    if (!problem.has(name)) continue;
    const Layout& part = problem[name];
    if (name == names.zeros) {
      expect<WrongType>(part.dtype == DType::int8, name, " has dtype ", part.dtype, ", but must be int8");
      expect(!is_fp8(values.dtype), name, " is given, but fp8 has no zero point");
    } else {
      expect<WrongType>(part.dtype == DType::float32 || is_half(part.dtype), name, " has dtype ", part.dtype,
                        ", but must be float32, float16 or bfloat16");
    }
    expect(part.shape == block.counts_in(shape), name, " has shape ", part.shape, ", but blocks of ",
           block.rows, "×", block.columns, " in a tensor of shape ", shape, " need shape ",
           block.counts_in(shape));
  }
}

}  // namespace opsmith
