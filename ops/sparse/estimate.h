// Rough times of the sparse products, fitted on an H100. They choose the default and the tuning candidates.
#pragma once

#include <algorithm>
#include <cmath>

#include "opsmith/h100.h"
#include "opsmith/sparse/format.h"

namespace opsmith::sparse {

using h100::kBytesPerSecond, h100::kGatheredBytesPerSecond;
/// A launch, and the dependent loads of the first task and its indices.
inline constexpr double kStartSeconds = 1.25 * h100::kLaunchSeconds;

/// The time of a kernel that gathers a dense row from L2 for each entry.
inline double gather_seconds(const Problem& problem) {
  const Layout& x = problem["x"];
  const int64_t row_bytes = round_up(x.shape[1] * size_of(x.dtype), 32);
  const double gathered = static_cast<double>(problem.prepared<Pattern>("A").nnz()) * row_bytes;
  return kStartSeconds + std::max(gathered / kGatheredBytesPerSecond, problem.bytes() / kBytesPerSecond);
}

/// Whether kernels with coarsening 2 or unroll 8 exist. Only float32 sums have them, for a short build.
inline bool has_variants(const Problem& problem, int lanes) {
  return lanes >= 8 && problem["x"].dtype == DType::float32 &&
         (!problem.has("reduce") || reduce_of(problem) <= Reduce::mean);
}

/// Whether rows have hundreds of entries, and there are enough of them to fill the GPU many times.
bool has_long_rows(const Problem& problem);

/// The distance between two settings, in doublings.
inline double steps_between(double a, double b) { return std::abs(std::log2(a / b)); }

/// A configuration is taken to lose this much for each step from the one that should suit best.
inline double with_steps(double seconds, double steps) { return seconds * (1 + 0.03 * steps); }

}  // namespace opsmith::sparse
