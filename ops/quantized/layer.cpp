#include "layer.h"

#include <cstdlib>
#include <utility>

namespace opsmith::quantized {

Layer::Layer(const Problem& problem)
    : gemm(problem),
      format(format_of(problem["values"].dtype)),
      has_offsets(problem.has("offsets")),
      groups(has_offsets ? problem["offsets"].shape[0] : 0) {
  const int64_t columns = Block(problem, "block", problem.integers("shape")).columns;
  chunks = columns >= gemm.k || columns % 128 == 0 ? 4 : columns % 64 == 0 ? 2 : columns % 32 == 0 ? 1 : 0;
}

void Layer::require_tensor_cores(const Problem& problem) const {
  require(is_half(gemm.a.dtype), "x has dtype ", gemm.a.dtype, ", not float16 or bfloat16");
  require(format != Format::e5m2, "the weight is float8_e5m2");
  require(chunks > 0, "a block's columns aren't a multiple of 32");
  require(gemm.m > 0 && gemm.n > 0 && gemm.k > 0, "a matrix is empty");
  require(gemm.m < (1 << 30) && groups < (1 << 20), "there are ", gemm.m, " rows in ", groups, " groups");
  const Layout& values = problem["values"];
  const int rank = values.rank();
  const int inner = format == Format::int4 ? 3 : 1;
  const Layout packed(values.dtype, values.device, values.shape);
  bool fits = values.alignment == kMaxAlignment && (format == Format::int4 || gemm.k % 16 == 0);
  for (int i = 0; i < rank; ++i) {
    const int64_t stride = values.strides[i];
    const bool is_rows = i == rank - inner - 1;
    fits &= i >= rank - inner
                ? stride == packed.strides[i]
                : stride >= (is_rows ? packed.strides[i] : 0) && stride * size_of(values.dtype) % 16 == 0;
  }
  require(fits, "the weight's rows aren't whole, aligned vectors");
  require(values.strides[rank - inner - 1] < (1 << 22), "the weight's rows are too far apart");
  for (const char* name : {"scales", "zeros", "shifts"}) {
    int64_t span = 0;
    for (int i = 0; problem.has(name) && i < problem[name].rank(); ++i)
      span += problem[name].shape[i] * std::abs(problem[name].strides[i]);
    require(span <= INT32_MAX, name, " spans over 2^31 elements");
  }
}

double Layer::likely_tiles(int tile_rows) const {
  const auto rows = static_cast<double>(gemm.m);
  if (groups <= 1) return std::ceil(rows / tile_rows) * static_cast<double>(gemm.batches());
  return std::max(rows / tile_rows + static_cast<double>(groups) / 2 * (rows > static_cast<double>(groups)),
                  std::min(rows, static_cast<double>(groups)));
}

LayerCall Layer::bind(const Call& call, int64_t slice) const {
  LayerCall bound{gemm.bind(call, slice), Weight(call), {.limit = gemm.m}};
  if (has_offsets)
    bound.offsets = {call["offsets"].as<int32_t>(), call["offsets"].strides[0], groups, gemm.m, true};
  bound.factor = std::exchange(bound.gemm.scale_b, {});
  return bound;
}

}  // namespace opsmith::quantized
