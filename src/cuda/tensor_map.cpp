#include "opsmith/device/tensor_map.h"

#include "cuda/driver.h"

namespace opsmith::device {

TensorMap make_tensor_map(const MatrixView& matrix, const TensorMapShape& shape) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int size = size_of(matrix.dtype);
  const CUtensorMapDataType type = shape.round_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : size == 1         ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2         ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                       : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUtensorMapSwizzle swizzle = shape.box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : shape.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                             : CU_TENSOR_MAP_SWIZZLE_32B;
  // With narrow boxes, the wider promotion has L2 look up more lines than it can.
  const CUtensorMapL2promotion promotion =
      shape.box_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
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

}  // namespace opsmith::device
