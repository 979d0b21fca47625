#include "stored_rows.h"

#include <bit>
#include <map>

#include "host.h"

namespace opsmith::sparse {
namespace {

/// Sorts the entries of rows into ranges of columns, and pads each row's share of a range to a bucket's
/// width.
class Buckets {
 public:
  Buckets(const Entries& left, const Storage& storage)
      : left_(left),
        storage_(storage),
        range_(static_cast<int32_t>(std::max<int64_t>(ceil_div(left.columns, storage.partitions), 1))),
        counts_(left.rows() * storage.partitions),
        starts_(counts_.size()) {
    in_parallel(left.rows(), std::ssize(left.indices), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        for (int32_t at = left.indptr[row]; at < left.indptr[row + 1]; ++at) ++counts_[cell(row, at)];
      }
    });
  }

  std::vector<Segments> lay_out() {
    std::vector<Segments> partitions(storage_.partitions);
    for (int partition = 0; partition < storage_.partitions; ++partition) {
      for (int32_t row = 0; row < left_.rows(); ++row) {
        const int64_t cell = int64_t{row} * storage_.partitions + partition;
        if (counts_[cell] == 0) continue;
        const int64_t width = width_for(counts_[cell]);
        const int64_t end = slots_ + round_up(counts_[cell], width);
        require(end <= kLargestCount, "with padding it would have over ", kLargestCount, " slots");
        statistics_[width].entries += counts_[cell];
        statistics_[width].slots += end - slots_;
        starts_[cell] = static_cast<int32_t>(std::exchange(slots_, end));
        partitions[partition].push_back({row, starts_[cell], static_cast<int32_t>(end)});
      }
    }
    return partitions;
  }

  /// One of the entries' arrays in the order of the slots, with -1 for padding.
  Indices fill(const Indices& source) const {
    Indices slots(slots_, -1);
    Indices next = starts_;
    in_parallel(left_.rows(), std::ssize(source), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        for (int32_t at = left_.indptr[row]; at < left_.indptr[row + 1]; ++at)
          slots[next[cell(row, at)]++] = source[at];
      }
    });
    return slots;
  }

  std::vector<Text> summary() const {
    const Text name = storage_.ell ? Text("ELL of width ", storage_.widest)
                                   : Text("hyb with ", storage_.partitions, " column partition(s)");
    std::vector<Text> lines{describe_part(name, std::ssize(left_.indices), slots_)};
    for (const auto& [width, statistics] : statistics_) {
      const Text bucket("  ", statistics.slots / width, " rows of width ", width);
      if (!storage_.ell) lines.push_back(describe_part(bucket, statistics.entries, statistics.slots));
    }
    return lines;
  }

 private:
  struct Statistics {
    int64_t entries = 0;
    int64_t slots = 0;
  };

  int64_t cell(int64_t row, int32_t at) const {
    return row * storage_.partitions + left_.indices[at] / range_;
  }
  int64_t width_for(uint32_t count) const {
    return storage_.ell ? storage_.widest : std::min<int64_t>(std::bit_ceil(count), storage_.widest);
  }

  const Entries& left_;
  Storage storage_;
  int32_t range_;
  Indices counts_;
  Indices starts_;
  int64_t slots_ = 0;
  std::map<int64_t, Statistics> statistics_;
};

}  // namespace

Text describe_part(const Text& name, int64_t entries, int64_t slots) {
  Text line(name, ": ", entries, " entries");
  if (slots <= entries) return line.add(", no padding");
  return line.add(" in ", slots, " slots, ",
                  std::round(1e3 * static_cast<double>(slots - entries) / slots) / 10, "% padding");
}

StoredRows::StoredRows(const Pattern& pattern)
    : partitions{rows_of(pattern.host_indptr())},
      columns(pattern.indices(), nullptr),
      summary{describe_part(Text("CSR"), pattern.nnz(), pattern.nnz())} {}

StoredRows::StoredRows(const Pattern& pattern, const Entries& left, const Storage& storage) {
  const Device device = pattern.device();
  if (storage.partitions == 0) {
    partitions = {rows_of(left.indptr)};
    std::erase_if(partitions[0], [](const Segment& row) { return row.begin == row.end; });
    columns = upload(left.indices, device);
    positions = upload(left.positions, device);
    summary = {describe_part(Text("CSR"), std::ssize(left.indices), 0)};
  } else {
    Buckets buckets(left, storage);
    partitions = buckets.lay_out();
    columns = upload(buckets.fill(left.indices), device);
    positions = upload(buckets.fill(left.positions), device);
    summary = buckets.summary();
  }
  for (int32_t row = 0; row < pattern.rows(); ++row) {
    if (pattern.host_indptr()[row] == pattern.host_indptr()[row + 1])
      partitions.back().push_back({row, 0, 0});
  }
}

}  // namespace opsmith::sparse
