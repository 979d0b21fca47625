// What the matmul kernels' costs have in common.
#pragma once

#include <algorithm>
#include <cmath>

#include "../common/cost_models.h"
#include "../common/pack.h"
#include "opsmith/h100.h"

namespace opsmith::estimate {

using namespace h100;

/// The time of overlapped activities: a smooth maximum, which exceeds the slowest more as they come close.
inline double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

/// The cost of a kernel that reaches `flops_per_second` on whole tiles of this size, once every SM has one.
inline Cost tiled(const char* model, const Problem& problem, const Gemm& gemm, int tile_m, int tile_n,
                  double flops_per_second) {
  const int processors = problem.gpu().multiprocessors;
  const int64_t tiles =
      ceil_div(gemm.m, tile_m) * ceil_div(gemm.n, tile_n) * gemm.batches() * (gemm.up ? 2 : 1);
  const auto waves = static_cast<double>(ceil_div(tiles, processors));
  const double flops = 2.0 * tile_m * tile_n * static_cast<double>(round_up(gemm.k, 32)) * waves *
                       processors * (is_complex(gemm.a.dtype) ? 4 : 1);
  return {.model = model,
          .trips = static_cast<double>(ceil_div(gemm.k, 32)) / 4,
          .serial_clocks = waves * tile_m * tile_n / (has_aligned_rows(gemm.out) && gemm.bare() ? 16 : 4),
          .bytes = problem.bytes(),
          .math_clocks = clocks_for(flops, flops_per_second)};
}

/// The cost of a vendor's library, which has a tile for every shape but is slow on unaligned operands.
inline Cost vendor(const Problem& problem, const Gemm& gemm, int alignment) {
  const DType dtype = gemm.a.dtype;
  const bool has_tensor_cores =
      peak_flops(dtype, gemm.precision) > peak_flops(DType::float64, gemm.precision);
  const bool is_slow = has_tensor_cores && alignment < 16;
  const double rate = is_slow ? 120e12 : peak_flops(dtype, gemm.precision);
  const auto tiles = static_cast<double>(ceil_div(gemm.m, 32) * ceil_div(gemm.n, 32) * gemm.batches());
  const double flops = 2.0 * 32 * 32 * tiles * static_cast<double>(round_up(gemm.k, 8)) * (gemm.up ? 2 : 1) *
                       (is_complex(dtype) ? 4 : 1);
  const int64_t thinner = std::min(gemm.m, gemm.n);
  static const CostModels kModels("cublas", {{"fma", "unaligned", "half", "8bit", "tf32", "rowwise"},
                                             {"single", "batch"},
                                             {"vector", "thin", "wide"}});
  // It has only a few kernels for fp8 with a scale for each row.
  const bool is_rowwise =
      is_fp8(dtype) && gemm.scale_a && (gemm.scale_a.row_stride != 0 || gemm.scale_b.column_stride != 0);
  const int math = is_rowwise            ? 5
                   : !has_tensor_cores   ? 0
                   : is_slow             ? 1
                   : is_half(dtype)      ? 2
                   : size_of(dtype) == 1 ? 3
                                         : 4;
  const auto terms = static_cast<double>(gemm.k);
  // It splits a long K, so the waits grow more slowly than K does.
  const double stride = has_tensor_cores && !is_slow ? 8 : 1;
  return {
      .model = kModels({math, gemm.batches() > 1,
                        thinner == 1    ? 0
                        : thinner <= 16 ? 1
                                        : 2}),
      .trips = std::sqrt(terms) / 4 / stride,
      .serial_clocks = 1500 + 10 * std::min(terms, 128.0) / stride,
      .bytes = (is_slow ? 2 : 1.1) * problem.bytes(),
      .cached_bytes = static_cast<double>(gemm.m * gemm.n * gemm.batches()) * size_of(gemm.out.dtype) / 40,
      .math_clocks = clocks_for(thinner == 1 ? problem.flops() : flops, rate),
      .issue_clocks = static_cast<double>(gemm.batches() * ceil_div(gemm.k, 32)) * 2};
}

}  // namespace opsmith::estimate
