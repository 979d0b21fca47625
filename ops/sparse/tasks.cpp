#include "tasks.h"

#include <bit>

#include "host.h"

namespace opsmith::sparse {
namespace {

constexpr int kPiecesBeforeCutting = 4;  // a cut costs a second pass, so a group first takes this many
constexpr int kClassBits = 5;
constexpr int kClasses = 32 << kClassBits;

/// Lengths within 4 entries or 3% share a class, so that similar rows keep their order and its locality.
int32_t length_class(int32_t length) {
  if (length == 0) return 0;
  const auto steps = static_cast<uint32_t>(length - 1) / 4;
  const int dropped = std::max(static_cast<int>(std::bit_width(steps)) - kClassBits - 1, 0);
  return 1 + (dropped << kClassBits) + static_cast<int32_t>(steps >> dropped);
}

void add_tasks(const Segment& segment, int rows_per_block, int piece, std::vector<Task>& tasks) {
  const int64_t length = segment.end - segment.begin;
  const auto pieces = static_cast<uint64_t>(ceil_div(length, piece));
  const auto sharers = static_cast<uint16_t>(std::min<uint64_t>(std::bit_ceil(pieces), rows_per_block));
  const int64_t cuts = std::max<int64_t>(ceil_div(pieces, rows_per_block * kPiecesBeforeCutting), 1);
  tasks.resize(round_up(std::ssize(tasks), sharers));
  for (int64_t cut = 0; cut < cuts; ++cut) {
    const auto begin = static_cast<int32_t>(segment.begin + length * cut / cuts);
    const auto end = static_cast<int32_t>(segment.begin + length * (cut + 1) / cuts);
    tasks.insert(tasks.end(), sharers, {begin, end, segment.row, sharers});
  }
}

}  // namespace

Segments rows_of(const Indices& indptr) {
  Segments rows(indptr.size() - 1);
  for (int32_t row = 0; row < std::ssize(rows); ++row) rows[row] = {row, indptr[row], indptr[row + 1]};
  return rows;
}

std::vector<Task> deal(const std::vector<Segments>& partitions, int rows_per_block, int piece) {
  std::vector<Task> tasks;
  for (const Segments& segments : partitions) {
    if (piece == 0) {
      for (const Segment& segment : segments) tasks.push_back({segment.begin, segment.end, segment.row});
      continue;
    }
    Indices keys;
    for (const Segment& segment : segments)
      keys.push_back(kClasses - 1 - length_class(segment.end - segment.begin));
    for (const int32_t i : group_by(keys, kClasses).order)
      add_tasks(segments[i], rows_per_block, piece, tasks);
  }
  tasks.resize(round_up(std::ssize(tasks), rows_per_block));
  require(std::ssize(tasks) <= kLargestCount, "it would need ", tasks.size(), " tasks");
  for (size_t first = 0; first < tasks.size(); first += rows_per_block) {
    const std::span block(&tasks[first], rows_per_block);
    const uint16_t most = std::ranges::max(block, {}, &Task::sharers).sharers;
    for (Task& task : block) task.most_sharers = most;
  }
  return tasks;
}

Indices result_rows(const std::vector<Task>& tasks) {
  Indices rows(tasks.size(), -1);
  for (size_t i = 0; i < tasks.size(); i += tasks[i].sharers) rows[i] = tasks[i].row;
  return rows;
}

}  // namespace opsmith::sparse
