// The sparse matrix: a pattern that is validated once and shared, and values that are an ordinary tensor.
#pragma once

#include <span>
#include <vector>

#include "opsmith/format_memory.h"
#include "opsmith/prepared.h"

namespace opsmith::sparse {

/// Rows, columns and entries are each counted in 32 bits.
inline constexpr int64_t kLargestCount = INT32_MAX;

using Indices = std::vector<int32_t>;

class Pattern;

/// A pattern whose entry i is entry `order[i]` of what it was made from.
struct Reordered {
  std::shared_ptr<const Pattern> pattern;
  Tensor order;  ///< int32, on the pattern's device
};

/// Where a matrix's entries are, in CSR order. It is immutable, and holds its own copy of the indices.
/// A row's columns may be in any order, and may repeat.
class Pattern final : public Prepared, public std::enable_shared_from_this<Pattern> {
 public:
  /// From int32 or int64 arrays on the context's device, which are read in the order of its stream. Throws
  /// InvalidArgument, naming the row, if they are inconsistent. Given a live pattern's own `indptr()` and
  /// `indices()`, it returns that pattern at once, with its formats.
  static std::shared_ptr<const Pattern> from_csr(const Context& context, const TensorView& indptr,
                                                 const TensorView& indices, int64_t rows, int64_t columns);
  /// The entries are sorted by row and then by column. Duplicates keep their order.
  static Reordered from_coo(const Context& context, const TensorView& row_indices,
                            const TensorView& column_indices, int64_t rows, int64_t columns);
  ~Pattern() override;

  int64_t rows() const { return std::ssize(host_indptr_) - 1; }
  int64_t columns() const { return columns_; }
  int64_t nnz() const { return host_indptr_.back(); }
  int64_t longest_row() const { return longest_row_; }
  /// Whether each row's columns strictly increase.
  bool canonical() const { return canonical_; }
  uint64_t fingerprint() const override { return fingerprint_; }
  Device device() const override { return indptr_.device; }
  /// Its size, how uneven its rows are, and how far its entries form runs, blocks or a 2:4 pattern.
  Dims statistics() const override { return statistics_; }

  /// int32, on the pattern's device. They must never be written.
  const TensorView& indptr() const { return indptr_; }
  const TensorView& indices() const { return indices_; }
  const Indices& host_indptr() const { return host_indptr_; }
  Indices host_indices() const;
  /// For each row, its column of least hash. The more columns two rows share, the likelier they share this
  /// one.
  const Indices& landmarks() const { return landmarks_; }

  std::shared_ptr<const Pattern> to(Device device) const;
  /// Built on first use, as a format is.
  const Reordered& transposed(const Context& context) const;

 private:
  Pattern(Indices indptr, const Indices& indices, int64_t columns, Device device);
  static Reordered sorted(const Indices& row_indices, const Indices& column_indices, int64_t rows,
                          int64_t columns, Device device);

  Indices host_indptr_;
  Indices landmarks_;
  int64_t columns_;
  int64_t longest_row_ = 0;
  bool canonical_ = true;
  uint64_t fingerprint_ = 0;
  Dims statistics_;
  Tensor indptr_;
  Tensor indices_;
};

/// Queues `to[i] = from[order[i]]`, for one-dimensional tensors of any dtype. `to` is contiguous.
void gather(const Context& context, const TensorView& from, const TensorView& order, const TensorView& to);

/// An operator takes one as two arguments: `{"A", *matrix.pattern}, {"A_values", matrix.values}`.
struct Matrix {
  std::shared_ptr<const Pattern> pattern;
  Tensor values;

  /// Its values are a copy, queued on the context's stream.
  Matrix transposed(const Context& context) const;
  Matrix to(Device device) const { return {pattern->to(device), values.to(device)}; }
};

}  // namespace opsmith::sparse
