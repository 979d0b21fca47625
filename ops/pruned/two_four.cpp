#include "two_four.h"

#include "../common/derived.h"
#include "estimate.h"
#include "passes/passes.h"

namespace opsmith::sparse {
namespace {

constexpr uint32_t kFirstTwo = 0b0100;  // metadata that selects columns 0 and 1

/// The values in a packed row.
int64_t pitch_of(int64_t columns) { return round_up(columns, 16) / 2; }

/// Removes the entries that are among the first two of their four columns. Rows must be sorted.
void remove_fitting(Entries& entries, const Config& /*settings*/) {
  std::vector<bool> taken(entries.indices.size());
  for (int64_t row = 0; row < entries.rows(); ++row) {
    for (int32_t at = entries.indptr[row]; at < entries.indptr[row + 1]; ++at)
      taken[at] = at < entries.indptr[row] + 2 || entries.indices[at - 2] / 4 != entries.indices[at] / 4;
  }
  entries.remove(taken);
}

/// The number of entries that are beyond 2:4.
int64_t count_left_over(const Problem& problem, const Context& context) {
  const auto& pattern = problem.prepared<Pattern>("W");
  return derived(context, pattern, "beyond 2:4", [&] {
    Entries entries(pattern);
    remove_fitting(entries, {});
    return std::ssize(entries.indices);
  });
}

/// The values of a weight that is exactly 2:4 are already in the kernel's order.
bool is_in_place(const Problem& problem, int64_t left_over) {
  const auto& pattern = problem.prepared<Pattern>("W");
  const Layout& values = problem["W_values"];
  return left_over == 0 && pattern.nnz() == pattern.rows() * pitch_of(pattern.columns()) &&
         values.contiguous() && values.alignment == 16;
}

int64_t packed_bytes(const Problem& problem) {
  const auto& pattern = problem.prepared<Pattern>("W");
  return pattern.rows() * pitch_of(pattern.columns()) * size_of(problem["x"].dtype);
}

class Metadata : public Prepared::Format {
 public:
  static const Metadata& of(const Context& context, const Call& call, bool in_place) {
    const auto& pattern = call.prepared<Pattern>("W");
    return pattern.format(context, "2:4", {{"in_place", in_place}},
                          [&] { return new Metadata(Entries(pattern), in_place, pattern.device()); });
  }

  Metadata(const Entries& entries, bool in_place, Device device)
      : view{round_up(entries.rows(), MetadataView::kWholeRows) / MetadataView::kSide} {
    const int64_t tiles_across = round_up(entries.columns, MetadataView::kWholeColumns) / MetadataView::kSide;
    std::vector<uint32_t> words(view.first_word(0, tiles_across), kFirstTwo * 0x11111111);
    const int64_t pitch = pitch_of(entries.columns);
    Indices sources(entries.rows() * pitch, -1);
    for (int64_t row = 0; row < entries.rows(); ++row) {
      const int32_t end = entries.indptr[row + 1];
      for (int32_t at = entries.indptr[row], next = at; at < end; at = next) {
        const int32_t column = entries.indices[at];
        while (next < end && entries.indices[next] / 4 == column / 4) ++next;
        // The two indices must increase, so a lone entry in the last column takes the second slot.
        const bool lone = next == at + 1;
        const int first = std::min(column % 4, 2);
        const int second = lone ? 3 : entries.indices[at + 1] % 4;
        int32_t* slots = &sources[row * pitch + column / 4 * 2];
        slots[column % 4 == 3] = entries.positions[at];
        if (!lone) slots[1] = entries.positions[at + 1];
        const auto [word, shift] = view.bit_address(row, column);
        words[word] ^= (kFirstTwo ^ static_cast<uint32_t>(first | second << 2)) << shift;
      }
    }
    view.words = arrays_.hold(words, device);
    if (!in_place) positions = arrays_.hold(sources, device);
  }

  MetadataView view;
  const int32_t* positions = nullptr;  ///< of each packed value among the weight's, or -1

 private:
  Arrays arrays_;
};

}  // namespace

double TwoFourPlan::other_seconds(const Problem& problem, const Context& context) {
  const auto& pattern = problem.prepared<Pattern>("W");
  require_canonical(pattern);
  const auto bytes = static_cast<double>(packed_bytes(problem));
  require_modest(problem, "the 2:4 part", bytes);
  const int64_t left_over = count_left_over(problem, context);
  const auto rest = Remainder::seconds(problem, left_over);
  require(rest.has_value(), left_over, " entries are beyond 2:4, and rows of ", pattern.columns(),
          " are too long for a pass over them");
  return *rest + (is_in_place(problem, left_over) ? 0 : estimate::pass(4 * bytes));
}

TwoFourPlan::TwoFourPlan(const Problem& problem, Planner& planner)
    : remainder_(problem, planner, count_left_over(problem, planner.context()), remove_fitting,
                 {{"two_four", 1}}),
      in_place_(is_in_place(problem, count_left_over(problem, planner.context()))) {
  if (!in_place_) packed_ = planner.reserve(packed_bytes(problem));
  planner.note(problem.prepared<Pattern>("W").nnz() - count_left_over(problem, planner.context()),
               " entries as 2:4, ", in_place_ ? "read where they lie" : "packed at each call");
}

void TwoFourPlan::prepare(const Context& context, const Call& call) const {
  Metadata::of(context, call, in_place_);
  remainder_.prepare(context, call);
}

void TwoFourPlan::run(const Context& context, const Call& call) const {
  const Metadata& metadata = Metadata::of(context, call, in_place_);
  const TensorView& values = call["W_values"];
  GemmCall bound = remainder_.run(context, call);
  bound.b = {in_place_ ? values.data : context.scratch(packed_), values.dtype, pitch_of(bound.k), 1};
  if (!in_place_) {
    pack_columns(context, {values.data, values.dtype, 0, values.strides[0]}, 1, metadata.positions,
                 bound.n * bound.b.row_stride, bound.b.data);
  }
  multiply(context, bound, metadata.view);
}

}  // namespace opsmith::sparse
