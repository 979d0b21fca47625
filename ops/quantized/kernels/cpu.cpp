// A layer on a quantised weight, on one CPU thread. It decodes a few of the weight's rows at a time.
#include <algorithm>

#include "../layer.h"

namespace opsmith::quantized {
namespace {

constexpr int kFeatures = 32;
constexpr int kRun = 64;  // terms summed before they join the total, which keeps long sums accurate

class CpuLayer : public Plan {
 public:
  CpuLayer(const Problem& problem, Planner& planner) : layer_(problem) {
    const int64_t depth_bytes = round_up(layer_.gemm.k, kRun) * std::max(size_of(layer_.gemm.a.dtype), 4);
    x_ = planner.reserve(layer_.gemm.m * depth_bytes);
    panel_ = planner.reserve(kFeatures * depth_bytes);
  }

  void run(const Context& context, const Call& given) const override {
    for (int64_t slice = 0; slice < layer_.gemm.slices(); ++slice) {
      const LayerCall call = layer_.bind(given, slice);
      for (int64_t i = 0; i < call.gemm.batches; ++i) {
        layer_.gemm.a.dtype == DType::float64 ? multiply<double>(context, call, call.gemm.batch(i))
                                              : multiply<float>(context, call, call.gemm.batch(i));
      }
    }
  }

 private:
  template <class A>
  void multiply(const Context& context, const LayerCall& call, BatchIndex batch) const {
    const GemmCall& gemm = call.gemm;
    A* x = context.scratch<A>(x_);
    A* panel = context.scratch<A>(panel_);
    for (int64_t i = 0; i < gemm.m * gemm.k; ++i) x[i] = gemm.a.load<A>(batch, i / gemm.k, i % gemm.k);
    for (int64_t group = 0, begin = 0; begin < gemm.m; ++group) {
      const int64_t end = std::max(begin, call.offsets[group]);
      const int depth = call.offsets.is_rest(group) ? 0 : call.weight.columns;
      for (int first = 0; first < gemm.n && begin < end; first += kFeatures) {
        decode(call.weight, group, first, depth, panel);
        for (int64_t row = begin; row < end; ++row) {
          A sums[kFeatures] = {};
          add_products(x + row * gemm.k, panel, depth, sums);
          for (int j = 0; j < kFeatures && first + j < gemm.n; ++j)
            call.finish(batch, row, first + j, sums[j]);
        }
      }
      begin = end;
    }
  }

  /// The panel has a row for each term. The last feature stands in for any past it.
  template <class A>
  static void decode(const Weight& weight, int64_t group, int first, int depth, A* panel) {
    for (int j = 0; j < kFeatures; ++j) {
      for (int k = 0; k < depth; k += kRun) {
        A run[kRun];
        weight.load_of_group(group, std::min(first + j, weight.rows - 1), k, run);
        for (int i = 0; i < kRun; ++i) panel[int64_t{k + i} * kFeatures + j] = run[i];
      }
    }
  }

  template <class A>
  static void add_products(const A* x, const A* panel, int depth, A (&sums)[kFeatures]) {
    for (int64_t start = 0; start < depth; start += kRun) {
      A run[kFeatures] = {};
      for (int64_t k = start; k < std::min<int64_t>(start + kRun, depth); ++k) {
        for (int j = 0; j < kFeatures; ++j) run[j] += x[k] * panel[k * kFeatures + j];
      }
      for (int j = 0; j < kFeatures; ++j) sums[j] += run[j];
    }
  }

  Layer layer_;
  Scratch x_, panel_;
};

const KernelOf<CpuLayer> kernel(
    {.name = "cpu", .operators = "_quantized_linear", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::quantized
