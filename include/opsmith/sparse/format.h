// Formats that compose. Rules take the entries that suit them in turn, and CSR or hyb holds the rest.
#pragma once

#include "opsmith/kernel.h"
#include "opsmith/sparse/matrix.h"
#include "opsmith/sparse/product.h"

namespace opsmith::sparse {

/// The entries that no rule has taken yet, as CSR arrays on the host.
struct Entries {
  explicit Entries(const Pattern& pattern);

  int64_t rows() const { return std::ssize(indptr) - 1; }
  /// `taken` has a flag for each element of `indices`.
  void remove(const std::vector<bool>& taken);

  int64_t columns;
  Indices indptr;
  Indices indices;
  Indices positions;  ///< each entry's place in the matrix's values
};

/// Some of a matrix's entries, in one format.
class Part {
 public:
  virtual ~Part() = default;
  /// Queues work that calls `product.store(product.destinations[i], ...)` once for each of `rows` and each
  /// feature. Where several results belong to one row, a later pass combines them.
  virtual void run(const Context& context, const Product& product) const = 0;

  Text name;            ///< for `explain`
  int64_t entries = 0;  ///< that it took
  int64_t slots = 0;    ///< that it holds them in, padding included
  Indices rows;         ///< the row that each of its results belongs to, or -1 for none
};

/// Removes the entries that suit its format, and returns them as a part on `device`. Null if none do.
/// `settings` is the kernel's configuration.
using Rule = std::unique_ptr<Part> (*)(Entries& left, const Config& settings, Device device);

/// How the entries that no rule takes are stored.
struct Storage {
  int partitions = 0;  ///< hyb's equal ranges of columns; 0 for CSR
  int widest = 0;      ///< hyb's widest bucket, a power of two; or ELL's only one
  bool ell = false;    ///< every row is padded to a multiple of `widest`
};

/// How the stored rows are dealt to threads. All are powers of two.
struct Schedule {
  int lanes = 8;            ///< the threads of a group, which takes one row or one piece of it: 4 to 32
  int rows_per_block = 32;  ///< the groups in a block
  int coarsening = 1;       ///< the 16-byte vectors of a row that a thread keeps: 1 or 2
  int piece = 32;           ///< a longer row is shared among groups; 0 keeps rows whole and in their order
  int unroll = 4;           ///< the entries that a thread gathers at once: 4, or without coarsening 8

  /// A good one for the problem's matrix and width.
  static Schedule suited_to(const Problem& problem);
};

/// A plan of spmm that runs a decomposition, on the host or a GPU. It is deterministic if its parts are.
class Composed : public Plan {
 public:
  /// It declines a matrix if there are rules, and none of them takes anything.
  Composed(const Problem& problem, Planner& planner, std::initializer_list<Rule> rules,
           const Storage& storage, const Schedule& schedule);
  Composed(const Problem& problem, Planner& planner, std::initializer_list<Rule> rules)
      : Composed(problem, planner, rules, {}, Schedule::suited_to(problem)) {}
  ~Composed() override;

  void prepare(const Context& context, const Call& call) const override;
  void run(const Context& context, const Call& call) const override;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace opsmith::sparse
