// The schedule that runs untuned.
#include <algorithm>
#include <bit>

#include "passes/passes.h"

namespace opsmith::sparse {
namespace {

int power_of_two_near(double wanted, int least, int most) {
  return static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp<double>(wanted * M_SQRT2, least, most))));
}

}  // namespace

Schedule Schedule::suited_to(const Problem& problem) {
  constexpr int kThreadsPerProcessor = 1024;
  constexpr int kLongRows = 24;  // entries, on average
  Schedule schedule;
  if (!problem.device().is_cuda()) return schedule;
  const auto& pattern = problem.prepared<Pattern>("A");
  const Layout& x = problem["x"];
  const int64_t vectors = std::max<int64_t>(ceil_div(x.shape[1] * size_of(x.dtype), 16), 1);

  // Where dense rows are gathered often, narrow tiles keep more of them in the caches. Where they aren't,
  // wide tiles spread the cost of starting a row.
  const bool long_rows = pattern.nnz() >= kLongRows * pattern.rows();
  schedule.lanes =
      static_cast<int>(std::clamp<uint64_t>(std::bit_ceil<uint64_t>(vectors), 4, long_rows ? 8 : 16));
  const double groups =
      static_cast<double>(problem.gpu().multiprocessors) * kThreadsPerProcessor / schedule.lanes;
  const double entries_per_group = static_cast<double>(pattern.nnz()) / groups;
  schedule.piece =
      power_of_two_near(entries_per_group / 2 * std::sqrt(ceil_div(vectors, schedule.lanes)), 8, 2048);
  schedule.rows_per_block = (long_rows ? 512 : 256) / schedule.lanes;
  return schedule;
}

}  // namespace opsmith::sparse
