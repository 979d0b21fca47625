// cuDNN's engines, through its backend API. The tuner searches among them.
#include "opsmith/vendor/cudnn.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "../../common/cost_models.h"
#include "../staging.h"

namespace opsmith::conv {
namespace {

using vendor::CudnnGraph;

/// Most fused engines compile when their plan is built, so only the first few are autotuned.
constexpr int kFusedEngines = 3;

/// cuDNN's good engines need every tensor packed in one format, and its fused ones channels-last.
Needs needs_of(const Convolution& conv, bool fused) {
  const Format format = fused ? Format::channels_last : conv.format();
  return {format, format, format, kMaxAlignment, fused ? Needs::Fuses::everything : Needs::Fuses::nothing};
}

/// cuDNN has few 1-D engines, so those calls keep a height of 1.
Dims used_axes(const Convolution& conv, int64_t Axis::* field) {
  if (conv.axes == 3) return {conv.depth.*field, conv.height.*field, conv.width.*field};
  return {conv.height.*field, conv.width.*field};
}

Layout used_dimensions(const Convolution& conv, Layout layout) {
  if (conv.axes == 3) return layout;
  for (Dims* dims : {&layout.shape, &layout.strides})
    *dims = {(*dims)[0], (*dims)[1], (*dims)[3], (*dims)[4]};
  return layout;
}

cudnnPointwiseMode_t mode_of(Activation activation) {
  constexpr cudnnPointwiseMode_t kModes[] = {CUDNN_POINTWISE_IDENTITY,  CUDNN_POINTWISE_RELU_FWD,
                                             CUDNN_POINTWISE_GELU_FWD,  CUDNN_POINTWISE_GELU_APPROX_TANH_FWD,
                                             CUDNN_POINTWISE_SWISH_FWD, CUDNN_POINTWISE_SIGMOID_FWD};
  return kModes[static_cast<int>(activation)];
}

/// cuDNN's padding must be symmetric, so asymmetric padding copies x into a larger, zeroed tensor.
Operand evenly_padded(const Convolution& conv, Format format) {
  Operand x = conv.x;
  int dimension = 2;
  for (const Axis& axis : {conv.depth, conv.height, conv.width})
    x.shape[dimension++] += axis.padding_after - axis.padding;
  return x.shape == conv.x.shape ? x : x.packed(format);
}

/// Its tensors are x, weight, y, the bias or the affine step's three rows, and the residual, in that order.
CudnnGraph graph_of(const Convolution& conv, Format format) {
  CudnnGraph graph(format == Format::channels_last);
  const auto x = graph.tensor(used_dimensions(conv, evenly_padded(conv, format)));
  const auto weight = graph.tensor(used_dimensions(conv, conv.weight));
  const auto y = graph.tensor(used_dimensions(conv, conv.y));

  int stages_left = int{bool{conv.bias}} + 3 * int{bool{conv.affine}} +
                    int{conv.activation != Activation::none} + int{bool{conv.residual}};
  Layout sums = used_dimensions(conv, conv.y);
  sums.dtype = DType::float32;
  const auto next_value = [&] { return stages_left-- > 0 ? graph.intermediate(sums) : y; };
  auto value = next_value();
  graph.convolution(
      static_cast<vendor::ConvDirection>(conv.direction), x, weight, value,
      {used_axes(conv, &Axis::stride), used_axes(conv, &Axis::padding), used_axes(conv, &Axis::dilation)});
  const auto combine = [&](cudnnPointwiseMode_t mode, const Layout& operand) {
    const auto before = value;
    const auto other = graph.tensor(used_dimensions(conv, operand));
    graph.pointwise(mode, before, other, value = next_value());
  };
  const auto by_channel = [&](Layout vector) {
    vector.shape = {1, conv.out_channels, 1, 1, 1};
    return vector;
  };
  if (conv.bias) combine(CUDNN_POINTWISE_ADD, by_channel(conv.bias));
  if (conv.affine) {
    for (const auto mode : {CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_MUL, CUDNN_POINTWISE_ADD})
      combine(mode, by_channel(conv.affine));
  }
  if (conv.activation != Activation::none) {
    const auto before = value;
    graph.pointwise(mode_of(conv.activation), before, value = next_value());
  }
  if (conv.residual) combine(CUDNN_POINTWISE_ADD, conv.residual);
  return graph;
}

bool may_fuse(const Convolution& conv, Precision precision) {
  // Engines that are compiled at run time round float32 to TF32, and no note says so.
  const bool has_engines =
      is_half(conv.dtype) || (conv.dtype == DType::float32 && precision != Precision::highest);
  const bool has_aligned_rows = conv.out_channels * size_of(DType::float32) % kMaxAlignment == 0;
  return conv.has_epilogue() && (!conv.affine || has_aligned_rows) && has_engines &&
         conv.format() == Format::channels_last && (!conv.bias || conv.bias.strides[1] == 1) &&
         (!conv.residual || conv.residual.is_packed(Format::channels_last));
}

/// Only its first engine is measured, and that is taken to stand for the rest.
Cost cost_of(const Problem& problem, const Convolution& conv, Format format, bool fused) {
  static const CostModels kModels("cudnn",
                                  {{"dense", "pointwise", "stem", "depthwise", "even_groups", "odd_groups"},
                                   {"half", "tf32", "fma"},
                                   {"forward", "grad_input", "grad_weight", "fused"},
                                   {"last", "first"}});
  const int64_t channels = conv.weight.shape[1];
  const bool is_depthwise = conv.groups > 1 && channels == 1;
  const bool is_weight = conv.direction == Direction::grad_weight;
  const bool is_first = format == Format::channels_first;
  const int math = is_half(conv.dtype)                                                         ? 0
                   : conv.dtype == DType::float32 && problem.precision() != Precision::highest ? 1
                                                                                               : 2;
  // It has engines of their own for groups whose width is a power of two.
  int kind = is_depthwise ? 3 : std::has_single_bit<uint64_t>(channels) ? 4 : 5;
  if (conv.groups == 1) kind = channels < 8 ? 2 : conv.weight.numel() == channels * conv.out_channels;
  // With few channels in a group, most of each of its tiles is padding.
  const auto filled = [&](int64_t count) { return std::min(1.0, static_cast<double>(count) / 32); };
  const double rate = is_depthwise ? 10e12
                                   : matrix_flops_per_second(problem, conv.dtype) * filled(channels) *
                                         filled(conv.out_channels / conv.groups);
  Cost cost =
      cost_at(kModels({kind, math, fused ? 3 : static_cast<int>(conv.direction), is_first}), problem, rate);
  const int64_t terms = (is_weight ? conv.y : conv.weight).numel() / conv.out_channels;
  cost.serial_clocks = std::sqrt(static_cast<double>(terms)) * (math == 2 ? 800 : 100);
  cost.latency_clocks = kind == 5 ? 4000.0 * static_cast<double>(conv.groups) : 0;
  // Its engines for tensor cores transpose channels-first tensors.
  if (is_first && !is_depthwise && math != 2) {
    for (const Operand* tensor : {&conv.x, &conv.weight, &conv.y})
      cost.add_pass(2.0 * static_cast<double>(tensor->bytes()));
  }
  // A strided input gradient visits every tap for each of its results.
  if (conv.direction == Direction::grad_input)
    cost.issue_clocks = cost.math_clocks * static_cast<double>(conv.height.stride * conv.width.stride - 1);
  return cost;
}

class CudnnConv : public StagedPlan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Convolution conv(problem);
    conv.require_terms();
    const int64_t elements = std::max(conv.x.numel(), conv.y.numel());
    require(conv.groups == 1 || elements <= INT32_MAX,
            "cuDNN's grouped engines aren't reliable past 2^31 elements, and a tensor has ", elements);

    const auto offer_engines = [&](bool fused, int most) {
      const Needs needs = needs_of(conv, fused);
      const Cost cost = needs.with_passes(cost_of(problem, conv, needs.x, fused), conv, problem);
      RelayedOffers likeliest(offers, [&](const Config& config, const Cost& /*none*/) {
        if (most-- > 0) offers.add(config, cost);
      });
      graph_of(needs.inner(conv, problem), needs.x).offer(problem, likeliest, 0, {{"fused", fused}});
    };
    // With several channels in a group, its first fused engine can take five times as long as a plain one.
    const bool is_erratic = conv.groups > 1 && conv.weight.shape[1] > 1;
    if (may_fuse(conv, problem.precision()) && (offers.exhaustive() || !is_erratic)) {
      try {
        offer_engines(true, kFusedEngines);
      } catch (const Unsupported&) {  // NOLINT(bugprone-empty-catch): the extra pass serves instead
      }
    }
    offer_engines(false, INT32_MAX);
  }

  CudnnConv(const Problem& problem, Planner& planner)
      : CudnnConv(problem, planner, needs_of(Convolution(problem), planner.config()["fused"] != 0)) {}

 private:
  CudnnConv(const Problem& problem, Planner& planner, const Needs& needs)
      : StagedPlan(problem, planner, needs), plan_(graph_of(conv(), needs.x), problem, planner) {
    Operand padded = evenly_padded(conv(), needs.x);
    if (padded.shape == conv().x.shape) return;
    padded_ = planner.reserve(padded.bytes());
    padded.shape = conv().x.shape;
    copy_ = conv().direction == Direction::grad_input ? StridedCopy(padded, conv().x)
                                                      : StridedCopy(conv().x, padded);
    planner.note("uneven padding takes one more copy");
  }

  void launch(const Context& context, const Addresses& at) const override {
    const auto row = [&](int index) {
      return at.affine ? static_cast<const float*>(at.affine) + index * conv().out_channels : nullptr;
    };
    const auto run_on = [&](const void* x) {
      plan_.run(context, {x, at.weight, at.y, at.bias, row(0), row(1), row(2), at.residual});
    };
    if (padded_.bytes == 0) return run_on(at.x);
    void* padded = context.scratch(padded_);
    const bool writes_x = conv().direction == Direction::grad_input;
    if (!writes_x) {
      OPSMITH_CUDA(cudaMemsetAsync(padded, 0, padded_.bytes, context.stream));
      copy_.run(context, at.x, padded);
    }
    run_on(padded);
    if (writes_x) copy_.run(context, padded, at.x);
  }

  vendor::CudnnPlan plan_;
  Scratch padded_;
  StridedCopy copy_;  ///< between x and its place in `padded_`
};

const KernelOf<CudnnConv> kernel({.name = "cudnn", .operators = kAllDirections, .rank = 10});

}  // namespace
}  // namespace opsmith::conv
