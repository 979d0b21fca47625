// The portable kernel: every dtype and layout, on one CPU thread. It is simple on purpose.
#include <algorithm>

#include "opsmith/gemm.h"

namespace opsmith {
namespace {

constexpr int64_t kColumns = 128;  // of b at a time, so that they stay in cache
constexpr int64_t kRun = 64;       // terms summed before they join the total, which keeps long sums accurate

/// Copies a block of a matrix to row-major order, in the type that it is summed in.
template <class A>
void widen(const MatrixView& from, BatchIndex batch, int64_t first_column, int64_t rows, int64_t columns,
           A* to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column)
      *to++ = from.load<A>(batch, row, first_column + column);
  }
}

template <class A>
void row_times_panel(const A* row, const A* panel, int64_t depth, int64_t columns, A* acc) {
  std::fill_n(acc, columns, A{});
  for (int64_t start = 0; start < depth; start += kRun) {
    A run[kColumns] = {};
    for (int64_t i = start; i < std::min(start + kRun, depth); ++i) {
      for (int64_t j = 0; j < columns; ++j) run[j] = run[j] + row[i] * panel[i * columns + j];
    }
    for (int64_t j = 0; j < columns; ++j) acc[j] = acc[j] + run[j];
  }
}

class CpuGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    static_cast<void>(Gemm(problem));  // It declines scales by blocks.
    offers.add();
  }

  CpuGemm(const Problem& problem, Planner& planner) : gemm_(problem) {
    const int64_t depth_bytes = gemm_.k * std::max(size_of(gemm_.a.dtype), 4);
    a_ = planner.reserve(gemm_.m * depth_bytes);
    b_ = planner.reserve(std::min(gemm_.n, kColumns) * depth_bytes);
    up_ = planner.reserve(gemm_.up ? b_.bytes : 0);
    gemm_.explain(planner);
    planner.note("copies the operands, a panel at a time, into the type that they are summed in");
  }

  void run(const Context& context, const Call& call) const override {
    for (int64_t slice = 0; slice < gemm_.slices(); ++slice) {
      const GemmCall bound = gemm_.bind(call, slice);
      visit(gemm_.a.dtype, [&]<class T>(std::type_identity<T>) {
        for (int64_t i = 0; i < bound.batches; ++i) multiply<Accumulator<T>>(context, bound, bound.batch(i));
      });
    }
  }

 private:
  template <class A>
  void multiply(const Context& context, const GemmCall& g, BatchIndex batch) const {
    A* a = context.scratch<A>(a_);
    A* b = context.scratch<A>(b_);
    A* up = context.scratch<A>(up_);
    widen(g.a, batch, 0, g.m, g.k, a);
    for (int64_t first = 0; first < g.n; first += kColumns) {
      const int64_t columns = std::min(kColumns, g.n - first);
      widen(g.b, batch, first, g.k, columns, b);
      if (g.up.data) widen(g.up, batch, first, g.k, columns, up);
      A acc[kColumns];
      A up_acc[kColumns] = {};
      for (int64_t row = 0; row < g.m; ++row) {
        row_times_panel(a + row * g.k, b, g.k, columns, acc);
        if (g.up.data) row_times_panel(a + row * g.k, up, g.k, columns, up_acc);
        for (int64_t j = 0; j < columns; ++j) g.finish(batch, row, first + j, acc[j], up_acc[j]);
      }
    }
  }

  Gemm gemm_;
  Scratch a_, b_, up_;
};

const KernelOf<CpuGemm> kernel(
    {.name = "cpu", .operators = kAllGemms, .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith
