#include "formats.h"

#include <algorithm>
#include <cmath>

#include "../sparse/stored_rows.h"
#include "../sparse/tasks.h"

namespace opsmith::sparse::expression {
namespace {

using generated::Piece;

/// Slot s of a row is column s % side of block s / side. The rows of a block share their slots' columns.
Segments lay_out_blocks(const Pattern& pattern, int side, Decomposition& made) {
  const Indices &indptr = pattern.host_indptr(), indices = pattern.host_indices();
  Indices columns, positions;
  Segments segments;
  for (int64_t top = 0; top < pattern.rows(); top += side) {
    const int64_t bottom = std::min(top + side, pattern.rows());
    Indices own(indices.begin() + indptr[top], indices.begin() + indptr[bottom]);
    for (int32_t& column : own) column /= side;
    std::ranges::sort(own);
    own.erase(std::ranges::unique(own).begin(), own.end());
    const int64_t first = std::ssize(columns), last = first + std::ssize(own);
    require(last * side * side <= std::min(64 * pattern.nnz() + (1 << 24), kLargestCount),
            "its blocks of side ", side, " would be nearly all padding");
    columns.insert(columns.end(), own.begin(), own.end());
    positions.resize(last * side * side, -1);
    for (auto row = static_cast<int32_t>(top); row < bottom; ++row) {
      segments.push_back({row, static_cast<int32_t>(first * side), static_cast<int32_t>(last * side)});
      for (int32_t at = indptr[row]; at < indptr[row + 1]; ++at) {
        const int64_t block = first + (std::ranges::lower_bound(own, indices[at] / side) - own.begin());
        int32_t& position = positions[(block * side + row % side) * side + indices[at] % side];
        require(position < 0, "row ", row, " has the column ", indices[at],
                " twice, which a block can't hold");
        position = at;
      }
    }
  }
  made.columns = upload(columns, pattern.device());
  made.positions = upload(positions, pattern.device());
  made.summary = {
      describe_part(Text("BSR with blocks of ", side, "x", side), pattern.nnz(), std::ssize(positions))};
  return segments;
}

/// One team merges partial results in turn, so a row with more than this many has them merged in groups
/// first.
constexpr int kMostMerged = 32;

/// Lists the merges of the partial results from `first` on. Any groups go to `early`.
Piece merge_of(int32_t row, unsigned first, unsigned count, std::vector<Piece>& early,
               int64_t& partial_count) {
  if (count <= kMostMerged) return {row, first, first + count};
  const auto group = static_cast<unsigned>(std::ceil(std::sqrt(count)));
  const auto first_group = static_cast<unsigned>(partial_count);
  for (unsigned at = 0; at < count; at += group)
    early.push_back(
        {row, first + at, first + std::min(at + group, count), static_cast<int>(partial_count++)});
  return {row, first_group, static_cast<unsigned>(partial_count)};
}

/// A row with several pieces gets adjacent partial results, and one piece of the last pass merges them.
void list_pieces(const Pattern& pattern, const std::vector<Task>& tasks, Decomposition& made) {
  Indices counts(pattern.rows()), next(pattern.rows(), -1);
  for (const Task& task : tasks) ++counts[task.row];
  std::vector<Piece> pieces, early, merges;
  for (const Task& task : tasks) {
    const int32_t row = task.row;
    if (counts[row] > 1 && next[row] < 0) {
      const auto first =
          static_cast<unsigned>(std::exchange(made.partial_count, made.partial_count + counts[row]));
      merges.push_back(merge_of(row, first, counts[row], early, made.partial_count));
      next[row] = static_cast<int32_t>(first);
    }
    pieces.push_back({row, static_cast<unsigned>(task.begin), static_cast<unsigned>(task.end),
                      counts[row] > 1 ? next[row]++ : -1});
  }
  made.pieces = upload(pieces, pattern.device()), made.piece_count = std::ssize(pieces);
  made.merges = upload(merges, pattern.device()), made.merge_count = std::ssize(merges);
  made.early_merges = upload(early, pattern.device()), made.early_count = std::ssize(early);
}

Decomposition* decompose(const Pattern& pattern, const Config& format, int length) {
  auto made = std::make_unique<Decomposition>();
  std::vector<Segments> partitions;
  if (format.has("block")) {
    partitions = {lay_out_blocks(pattern, static_cast<int>(format["block"]), *made)};
  } else {
    const bool is_ell = format.has("width"), is_padded = is_ell || format.has("widest");
    const Storage storage{static_cast<int>(format.get("partitions", 1)),
                          static_cast<int>(format.get(is_ell ? "width" : "widest", 0)), is_ell};
    StoredRows stored = is_padded ? StoredRows(pattern, Entries(pattern), storage) : StoredRows(pattern);
    partitions = std::move(stored.partitions);
    made->columns = stored.columns, made->positions = stored.positions, made->summary = stored.summary;
    if (is_padded) length = storage.widest;
  }
  list_pieces(pattern, make_tasks(pattern, partitions, 1, length), *made);
  return made.release();
}

}  // namespace

View::View(const Context& context, const Arguments& arguments, const Space& space, int mode)
    : pattern(&pattern_of(arguments, space, mode)) {
  if (mode == 0) return;
  const Reordered& transposed = pattern->transposed(context);
  pattern = transposed.pattern.get(), order = transposed.order.as<int32_t>();
}

const Decomposition& Decomposition::of(const Context& context, const Pattern& pattern, const Config& format,
                                       int length) {
  return pattern.format(context, "pieces", Config(format).add("length", length),
                        [&] { return decompose(pattern, format, length); });
}

std::shared_ptr<const Pattern> upload_pattern(const Indices& indptr, const Indices& indices, int64_t columns,
                                              Device device) {
  const auto view = [](const Indices& x) {
    return TensorView({DType::int32, Device::cpu(), {std::ssize(x)}}, const_cast<int32_t*>(x.data()));
  };
  return Pattern::from_csr({}, view(indptr), view(indices), std::ssize(indptr) - 1, columns)->to(device);
}

std::vector<Text> describe_format(const Context& context, const Problem& problem, const Sizes& sizes,
                                  const Stage& stage, const Schedule& schedule) {
  const std::string& target = sizes.stages.arrays[stage.target].name;
  if (!schedule.entry) return {Text(target, " has no main loop over entries")};
  const Space& space = sizes.stages.program.spaces[schedule.entry->target];
  std::vector<Text> lines{Text(target, " follows ", space.name, " by its dimension ", schedule.mode)};
  if (!schedule.is_listed()) return {lines[0], Text("  CSR in its own order, with no preparation")};
  const View view(context, problem, space, schedule.mode);
  const Decomposition& made = Decomposition::of(context, *view.pattern, schedule.format, schedule.piece);
  for (const Text& line : made.summary) lines.emplace_back("  ", line);
  lines.emplace_back("  ", made.piece_count, " pieces in one launch");
  if (schedule.reduction && made.merge_count > 0)
    lines.emplace_back(made.early_count > 0 ? "  two more passes merge " : "  a second pass merges ",
                       made.partial_count - made.early_count, " partial results into ", made.merge_count,
                       " rows");
  return lines;
}

}  // namespace opsmith::sparse::expression
