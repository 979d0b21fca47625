// A warp takes an edge, and adds its source's row to its target's with atomics. The host runs the same jobs.
#undef NDEBUG  // The assertion is how a kernel that never waits reports a bad edge.

#include <cassert>

#include "opsmith/cost.h"
#include "opsmith/device/each.cuh"
#include "opsmith/sparse/product.h"

namespace opsmith::edges {
namespace {

using sparse::Dense;

/// In the order of the words of `mean_by`.
enum class MeanBy : uint8_t { none, source, target };

template <class T>
OPSMITH_HOST_DEVICE void add_to(T& total, T term) {
#ifdef __CUDA_ARCH__
  atomicAdd(&total, term);
#else
  total += term;
#endif
}

/// One end of every edge.
struct Ends {
  Ends(const TensorView& indices, int64_t nodes)
      : data(indices.data),
        stride(indices.strides[0]),
        is_wide(indices.dtype == DType::int64),
        nodes(nodes) {}

  const void* data;
  int64_t stride;
  bool is_wide;
  int64_t nodes;

  OPSMITH_HOST_DEVICE int64_t operator[](int64_t edge) const {
    const int64_t node = is_wide ? static_cast<const int64_t*>(data)[edge * stride]
                                 : static_cast<const int32_t*>(data)[edge * stride];
#ifdef __CUDA_ARCH__
    assert(node >= 0 && node < nodes && "an edge has a node out of range");
#else
    expect(node >= 0 && node < nodes, "edge ", edge, " has the node ", node, ", but there are ", nodes);
#endif
    return node;
  }
};

struct Job {
  Ends sources, targets;
  Dense x, out;
  int64_t width;
  MeanBy mean_by;
  int32_t* degrees;

  OPSMITH_HOST_DEVICE const Ends& counted() const { return mean_by == MeanBy::source ? sources : targets; }
  OPSMITH_HOST_DEVICE int64_t degree_count() const { return mean_by == MeanBy::none ? 0 : counted().nodes; }
};

struct Clear : Job {
  int64_t rows;

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    if (row < degree_count() && lanes.index == 0) degrees[row] = 0;
    if (row >= targets.nodes) return;
    for (int64_t i = lanes.index; i < width; i += Lanes::kSize) out.at<T>(row, i) = 0;
  }
};

struct Count : Job {
  int64_t elements;

  template <class T>
  OPSMITH_HOST_DEVICE void compute(int64_t edge) const {
    add_to(degrees[counted()[edge]], 1);
  }
};

struct Scatter : Job {
  int64_t rows;  ///< the edges

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t edge, Lanes lanes) const {
    const int64_t source = sources[edge], target = targets[edge];
    const T factor = mean_by == MeanBy::source ? 1 / static_cast<T>(degrees[source]) : 1;
#pragma unroll 4
    for (int64_t i = lanes.index; i < width; i += Lanes::kSize)
      add_to(out.at<T>(target, i), factor * x.at<T>(source, i));
  }
};

/// Dividing last keeps a mean of whole numbers exact. Most rows of a sampled graph need no division.
struct Divide : Job {
  int64_t rows;

  template <class T, class Lanes>
  OPSMITH_HOST_DEVICE void compute(int64_t row, Lanes lanes) const {
    const int32_t degree = degrees[row];
    if (degree < 2) return;
    for (int64_t i = lanes.index; i < width; i += Lanes::kSize) out.at<T>(row, i) /= static_cast<T>(degree);
  }
};

template <class T, class RowJob>
void for_rows(const Context& context, const RowJob& job) {
  if (!context.device.is_cuda()) return device::for_each_row_on_host<T>(job);
  job.width > 8 ? device::for_each_row<T, 32>(context, job) : device::for_each_row<T, 4>(context, job);
}

class Aggregate : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    if (!problem.device().is_cuda()) return offers.add();
    require(!problem.deterministic(), "it adds a row's edges in no fixed order");
    const double gathered = problem.flops() * size_of(problem["x"].dtype);
    offers.add({}, Cost{.passes = 2, .trips = 3, .bytes = problem.bytes() + gathered}.seconds());
  }

  Aggregate(const Problem& problem, Planner& planner)
      : mean_by_(static_cast<MeanBy>(problem.choice("mean_by"))) {
    const int64_t nodes = mean_by_ == MeanBy::source ? problem["x"].shape[0] : problem.integer("rows");
    if (mean_by_ != MeanBy::none) degrees_ = planner.reserve(nodes * int64_t{sizeof(int32_t)});
    if (problem.device().is_cuda()) planner.nondeterministic();
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView &x = call["x"], &out = call["out"];
    const int64_t edges = call["sources"].numel();
    const Job job{.sources = {call["sources"], x.shape[0]},
                  .targets = {call["targets"], out.shape[0]},
                  .x = Dense::of(x),
                  .out = Dense::of(out),
                  .width = x.shape[1],
                  .mean_by = mean_by_,
                  .degrees = context.scratch<int32_t>(degrees_)};
    const auto run_as = [&]<class T>(T) {
      for_rows<T>(context, Clear{job, std::max(out.shape[0], job.degree_count())});
      if (mean_by_ != MeanBy::none) device::for_each_element<void>(context, Count{job, edges});
      for_rows<T>(context, Scatter{job, edges});
      if (mean_by_ == MeanBy::target) for_rows<T>(context, Divide{job, out.shape[0]});
    };
    x.dtype == DType::float32 ? run_as(0.0F) : run_as(0.0);
  }

 private:
  MeanBy mean_by_;
  Scratch degrees_;
};

const KernelOf<Aggregate> on_gpu({.name = "cuda.scatter", .operators = "_aggregate", .baseline = true});
const KernelOf<Aggregate> on_cpu(
    {.name = "cpu", .operators = "_aggregate", .device = DeviceKind::cpu, .baseline = true});

}  // namespace
}  // namespace opsmith::edges
