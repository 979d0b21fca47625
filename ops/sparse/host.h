// What preparing a matrix on the host needs.
#pragma once

#include <algorithm>
#include <future>
#include <thread>

#include "opsmith/error.h"
#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {

/// Calls `visit(first, last)` on ranges that cover [0, count), on as many threads as `work` steps repay.
/// If several throw, the earliest range's exception is passed on.
template <class Visit>
void in_parallel(int64_t count, int64_t work, const Visit& visit) {
  constexpr int64_t kWorkPerThread = 1 << 20;
  const int64_t cores = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  const int64_t threads = std::clamp<int64_t>(work / kWorkPerThread, 1, cores);
  std::vector<std::future<void>> others;
  for (int64_t i = 1; i < threads; ++i)
    others.push_back(std::async(std::launch::async, visit, count * i / threads, count * (i + 1) / threads));
  visit(int64_t{0}, count / threads);
  for (std::future<void>& other : others) other.get();
}

/// The items 0, 1, 2... in order of their keys, and where each key's begin. Equal keys keep their order.
struct Grouped {
  Indices offsets;
  Indices order;
};
Grouped group_by(const Indices& keys, int64_t key_count);

/// The row of each entry.
Indices expand_rows(const Indices& indptr);

}  // namespace opsmith::sparse
