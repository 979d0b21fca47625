// Grouped and block-scaled products on one CPU thread, summed in float64.
#include <algorithm>

#include "../grouped.h"

namespace opsmith::grouped {
namespace {

constexpr int64_t kColumns = 64;  // of b at a time, so that they stay in cache

class CpuGrouped : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    Grouped(problem).require_groups_or_blocks();
    offers.add();
  }

  CpuGrouped(const Problem& problem, Planner& planner)
      : grouped_(problem), panel_(planner.reserve(grouped_.k * 2 * kColumns * int64_t{sizeof(double)})) {}

  void run(const Context& context, const Call& given) const override {
    for (int64_t slice = 0; slice < grouped_.slices(); ++slice) {
      const GroupedCall call = grouped_.bind(given, slice);
      int64_t begin = 0;
      for (int64_t group = 0; group < call.offsets.groups + int{!call.splits_terms}; ++group) {
        const int64_t end = std::max(begin, call.offsets[group]);
        const Span rows = call.splits_terms ? Span{0, grouped_.m} : Span{begin, end};
        const Span terms =
            call.splits_terms ? Span{begin, end} : Span{0, call.offsets.is_rest(group) ? 0 : grouped_.k};
        auto* const multiply = grouped_.a.dtype == DType::float64 ? multiply_as<double> : multiply_as<float>;
        if (rows.end > rows.begin) multiply(call, group, rows, terms, context.scratch<double>(panel_));
        begin = end;
      }
    }
  }

 private:
  struct Span {
    int64_t begin, end;
  };

  /// A row of the panel has columns of `b`, and then the same columns of `up`.
  template <class A>
  static void multiply_as(const GroupedCall& call, int64_t group, Span rows, Span terms, double* panel) {
    const GemmCall& gemm = call.gemm;
    for (int64_t first = 0; first < gemm.n; first += kColumns) {
      const int64_t columns = std::min(kColumns, gemm.n - first);
      const int64_t width = columns * (gemm.gated ? 2 : 1);
      for (int64_t j = 0; j < width; ++j) {
        for (int64_t k = terms.begin; k < terms.end; ++k)
          panel[k * width + j] = call.right<A>(j < columns ? gemm.b : gemm.up, group, k, first + j % columns);
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        double sums[2 * kColumns] = {};
        for (int64_t k = terms.begin; k < terms.end; ++k) {
          const double left = call.left<A>(row, k);
          for (int64_t j = 0; j < width; ++j) sums[j] += left * panel[k * width + j];
        }
        for (int64_t j = 0; j < columns; ++j)
          call.finish<A>(group, row, first + j, sums[j], sums[columns + j]);
      }
    }
  }

  Grouped grouped_;
  Scratch panel_;
};

const KernelOf<CpuGrouped> of_groups({.name = "cpu",
                                      .operators = "grouped_matmul _grouped_sums _gated_grouped_matmul",
                                      .device = DeviceKind::cpu,
                                      .baseline = true});
const KernelOf<CpuGrouped> of_blocks(
    {.name = "cpu.blocks", .operators = "scaled_matmul", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::grouped
