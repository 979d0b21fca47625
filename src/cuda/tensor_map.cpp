#include "opsmith/cuda/tensor_map.h"

#include <array>
#include <vector>

#include "cuda/driver.h"

namespace opsmith::device {
namespace {

TensorMap encoded(const MatrixView& matrix, const TensorMapShape& shape) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int size = size_of(matrix.dtype);
  const CUtensorMapDataType type = shape.round_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : size == 1         ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2         ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                       : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUtensorMapSwizzle swizzle = shape.box_bytes > 128    ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : shape.box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : shape.box_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                              : CU_TENSOR_MAP_SWIZZLE_32B;
  // With narrow boxes, 256-byte promotion would exceed L2's rate of look-ups.
  const CUtensorMapL2promotion promotion =
      shape.box_bytes >= 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const auto [outer, inner] = matrix.batch_strides;
  const auto count = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const auto bytes = [&](int64_t stride) { return count((stride ? stride : shape.leading) * size); };
  const cuuint64_t sizes[] = {count(shape.columns), count(shape.rows), count(inner ? shape.batches.inner : 1),
                              count(outer ? shape.batches.outer : 1)};
  const cuuint64_t strides[] = {bytes(shape.leading), bytes(inner), bytes(outer)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(shape.box_bytes / size),
                            static_cast<cuuint32_t>(shape.box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};

  TensorMap map;
  const CUresult status =
      encode(reinterpret_cast<CUtensorMap*>(&map), type, 4, matrix.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  expect<Error>(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled gave error ", static_cast<int>(status),
                " for a ", shape.rows, "×", shape.columns, " matrix with row stride ", shape.leading);
  return map;
}

/// Everything that `encoded` depends on.
using Key = std::array<int64_t, 12>;

Key key_of(const MatrixView& matrix, const TensorMapShape& shape) {
  return {reinterpret_cast<intptr_t>(matrix.data),
          static_cast<int>(matrix.dtype),
          matrix.batch_strides.outer,
          matrix.batch_strides.inner,
          shape.rows,
          shape.columns,
          shape.leading,
          shape.batches.outer,
          shape.batches.inner,
          shape.box_rows,
          shape.box_bytes,
          shape.round_to_tf32};
}

}  // namespace

// Maps are cached per thread. Weights don't move and allocators reuse addresses, so most calls hit.
TensorMap make_tensor_map(const MatrixView& matrix, const TensorMapShape& shape) {
  constexpr int kSlotBits = 9;
  struct Entry {
    TensorMap map;
    Key key;  ///< all zeros in an unused entry, which no real key is
  };
  thread_local std::vector<Entry> recent(1 << kSlotBits);
  const Key key = key_of(matrix, shape);
  uint64_t hash = 0;
  for (const int64_t word : key) hash = (hash + word) * 0x9e3779b97f4a7c15;
  Entry& entry = recent[hash >> (64 - kSlotBits)];
  if (entry.key != key) entry = {encoded(matrix, shape), key};
  return entry.map;
}

}  // namespace opsmith::device
