// The models from which the matmul kernels estimate their times.
#pragma once

#include <algorithm>
#include <cmath>

#include "../common/h100.h"
#include "passes/pack.h"

namespace opsmith::estimate {

using namespace h100;

/// The time of overlapped activities: a smooth maximum, which exceeds the slowest more as they come close.
inline double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

/// The time of a kernel that reaches `flops_per_second` on whole tiles of this size, once every SM has one.
inline double tiled(const Problem& problem, const Gemm& gemm, int tile_m, int tile_n,
                    double flops_per_second) {
  const int processors = problem.gpu().multiprocessors;
  const int64_t tiles =
      ceil_div(gemm.m, tile_m) * ceil_div(gemm.n, tile_n) * gemm.batches() * (gemm.up ? 2 : 1);
  const double flops = 2.0 * tile_m * tile_n * static_cast<double>(round_up(gemm.k, 32) + 16) *
                       static_cast<double>(round_up(tiles, processors)) * (is_complex(gemm.a.dtype) ? 4 : 1);
  return kLaunchSeconds + std::max(flops / flops_per_second, problem.bytes() / kBytesPerSecond);
}

/// The time of a vendor's library, which has a tile for every shape but is slow on unaligned operands.
inline double vendor(const Problem& problem, const Gemm& gemm, int alignment) {
  const double peak = peak_flops(gemm.a.dtype, gemm.precision);
  const double rate = alignment < 16 ? std::min(peak, 120e12) : peak;
  const double padded = static_cast<double>(round_up(gemm.m, 32) * round_up(gemm.n, 32) * gemm.batches());
  const double flops =
      problem.flops() * padded /
      static_cast<double>(std::max<int64_t>(gemm.out.rows * gemm.out.columns * gemm.batches(), 1));
  const double per_matrix = 3e-9 * static_cast<double>(gemm.batches());
  const double streaming = (alignment < 16 ? 3 : 1.12) * problem.bytes() / kBytesPerSecond;
  const double starting = (size_of(gemm.a.dtype) < 4 ? 1.6 : 2.1) * kLaunchSeconds;
  return starting + overlapped({flops / rate, streaming, per_matrix});
}

/// The time of an extra pass that moves this many bytes.
inline double pass(double bytes) { return 0.8 * kLaunchSeconds + bytes / (0.8 * kBytesPerSecond); }

inline double copy(const Packing& operand) { return operand.traffic() > 0 ? pass(operand.traffic()) : 0; }

}  // namespace opsmith::estimate
