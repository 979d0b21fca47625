// The definitions: a quantised tensor's values, and a layer on them. They take every call.
#include "../../common/runs.h"
#include "../../common/strided_indexer.h"
#include "../layer.h"
#include "opsmith/device/each.cuh"

namespace opsmith::quantized {
namespace {

struct DequantizeJob {
  Weight weight;
  Runs out;
  StridedIndexer<5> matrices;  ///< over the result, and then the weight's parts
  int64_t elements;

  template <class A>
  OPSMITH_HOST_DEVICE void compute(int64_t index) const {
    const int64_t line = index / out.across();
    const auto column = static_cast<int>(index - line * out.across()) * kRun;
    const auto row = static_cast<int>(line % weight.rows);
    int64_t starts[5];
    matrices.locate(line / weight.rows, starts);
    Run<A> run;
    weight.load({starts[1], starts[2], starts[3], starts[4]}, row, column, run.values);
    // Rounding a zero point can take a code just past the largest value that was quantised.
    const A largest = out.dtype == DType::float16    ? 65504
                      : out.dtype == DType::bfloat16 ? 0x1.fep127F
                                                     : INFINITY;
    for (A& value : run.values) {
      if (fabs(value) > largest && fabs(value) < INFINITY) value = copysign(largest, value);
    }
    out.store(starts[0] + row * out.row_stride, column, run);
  }
};

class Dequantize : public Plan {
 public:
  explicit Dequantize(const Problem& problem) {
    const Dims leading = problem["out"].shape.drop_last(2);
    require(leading.size() <= StridedIndexer<5>::kMaxDimensions, "it takes up to ten dimensions");
    const auto of = [&](const char* name) { return problem.has(name) ? problem[name].strides : Dims{}; };
    matrices_ = {leading, {of("out"), of("values"), of("scales"), of("zeros"), of("shifts")}};
  }

  void run(const Context& context, const Call& call) const override {
    const Runs out(call["out"]);
    const DequantizeJob job{Weight(call), out, matrices_, call["out"].numel() / out.columns * out.across()};
    out.dtype == DType::float64 ? device::for_each_element<double>(context, job)
                                : device::for_each_element<float>(context, job);
  }

 private:
  StridedIndexer<5> matrices_;
};

/// A warp computes each element.
struct LayerJob {
  LayerCall call;
  int64_t rows;

  template <class A, class Lanes>
  __device__ void compute(int64_t index, Lanes lanes) const {
    const GemmCall& gemm = call.gemm;
    const int64_t row = index % gemm.m;
    const auto column = static_cast<int>(index / gemm.m % gemm.n);
    const BatchIndex batch = gemm.batch(index / gemm.m / gemm.n);
    const int64_t group = call.offsets.group_of(row);
    double sum = 0;
    for (int k = lanes.index * 4; k < gemm.k && !call.offsets.is_rest(group); k += Lanes::kSize * 4) {
      A weights[4];
      call.weight.load_of_group(group, column, k, weights);
      for (int i = 0; i < 4; ++i)
        sum += k + i < gemm.k ? static_cast<double>(gemm.a.load<A>(batch, row, k + i)) * weights[i] : 0;
    }
    sum = lanes.sum(sum);
    if (lanes.index == 0) call.finish(batch, row, column, static_cast<A>(sum));
  }
};

class DirectLayer : public Plan {
 public:
  explicit DirectLayer(const Problem& problem) : layer_(problem) {}

  void run(const Context& context, const Call& call) const override {
    for (int64_t slice = 0; slice < layer_.gemm.slices(); ++slice) {
      const LayerJob job{layer_.bind(call, slice), call["out"].numel() / layer_.gemm.slices()};
      layer_.gemm.a.dtype == DType::float64 ? device::for_each_row<double, 32>(context, job)
                                            : device::for_each_row<float, 32>(context, job);
    }
  }

 private:
  Layer layer_;
};

const KernelOf<Dequantize> on_gpu({.name = "cuda", .operators = "_dequantize", .baseline = true});
const KernelOf<Dequantize> on_cpu(
    {.name = "cpu", .operators = "_dequantize", .device = DeviceKind::cpu, .baseline = true});
const KernelOf<DirectLayer> layer(
    {.name = "cuda.direct", .operators = "_quantized_linear", .rank = 100, .baseline = true});

}  // namespace
}  // namespace opsmith::quantized
