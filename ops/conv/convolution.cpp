// Validates a call's arguments and lowers them to a Convolution.
#include "convolution.h"

#include <algorithm>
#include <cstdlib>

#include "opsmith/h100.h"

namespace opsmith::conv {
namespace {

/// Under this, no product of a window's sizes overflows.
constexpr int64_t kLargestSetting = INT32_MAX;
constexpr int64_t kWidestWindow = 64;

/// The shape of x or of the weight, from the tensor or, where that is the result, from a list of sizes.
struct Shape {
  Shape(const Problem& problem, const char* tensor, const char* sizes)
      : dims(problem.has(tensor) ? problem[tensor].shape : problem.integers(sizes)),
        text(problem.has(tensor) ? Text(tensor, " has shape ", dims) : Text(sizes, " is ", dims)) {
    for (const int64_t size : dims) expect(size >= 0, text, ", but no size may be negative");
  }

  explicit Shape(const Dims& result) : dims(result), text("the result has shape ", dims) {}

  Dims dims;
  Text text;
};

int64_t setting(const Problem& problem, const char* name, int axes, int axis, int64_t least) {
  const Dims& values = problem.integers(name);
  expect(values.size() == 1 || values.size() == axes, name, " is ", values,
         ", but must be one integer, or one for each of the ", axes, " spatial dimensions");
  const int64_t value = values[values.size() == 1 ? 0 : axis];
  expect(value >= least, name, " is ", values, ", but must be at least ", least);
  expect(value <= kLargestSetting, name, " is ", values, ", but must be at most ", kLargestSetting);
  return value;
}

int64_t setting_of_groups(const Problem& problem) {
  const int64_t groups = problem.integer("groups");
  expect(groups >= 1, "groups is ", groups, ", but must be at least 1");
  expect(groups <= kLargestSetting, "groups is ", groups, ", but must be at most ", kLargestSetting);
  return groups;
}

Axis axis_of(const Problem& problem, const Shape& x, const Shape& weight, int index) {
  const int axes = weight.dims.size() - 2;
  Axis axis{.in = x.dims[index - axes],
            .taps = weight.dims[index - axes],
            .stride = setting(problem, "stride", axes, index, 1),
            .dilation = setting(problem, "dilation", axes, index, 1)};
  expect(axis.taps >= 1 && axis.taps <= kLargestSetting, weight.text,
         ", but a filter's sizes must be from 1 to ", kLargestSetting);
  const int64_t reach = axis.dilation * (axis.taps - 1);
  constexpr int kNumbers = -1;
  constexpr int kSame = 0;
  if (const int word = problem.choice("padding"); word == kNumbers) {
    axis.padding = axis.padding_after = setting(problem, "padding", axes, index, 0);
  } else if (word == kSame) {
    expect(axis.stride == 1, "padding is 'same', which needs stride 1, but stride is ",
           problem.integers("stride"));
    axis.padding = reach / 2;
    axis.padding_after = reach - axis.padding;
  }
  int64_t padded = 0;
  expect(!__builtin_add_overflow(axis.in, axis.padding + axis.padding_after, &padded), x.text,
         ", which is too large");
  expect(reach < padded, x.text, " and ", weight.text, ": in spatial dimension ", index, " the filter spans ",
         reach + 1, ", which is more than the padded input's ", padded);
  axis.out = (padded - reach - 1) / axis.stride + 1;
  return axis;
}

/// The shape of a transposed convolution's result.
Shape transposed_shape(const Problem& problem, const Shape& weight, int axes) {
  const Shape x(problem, "x", "");
  expect(x.dims.size() == axes + 1 || x.dims.size() == axes + 2, x.text, " and ", weight.text,
         ": the input must have ", axes + 2, " dimensions, or ", axes + 1, " without a batch");
  expect(x.dims[-axes - 1] == weight.dims[0], x.text, " and ", weight.text, ": the input must have ",
         weight.dims[0], " channels");
  Dims shape = x.dims;
  shape[-axes - 1] = weight.dims[1] * setting_of_groups(problem);
  for (int i = 0; i < axes; ++i) {
    const int64_t stride = setting(problem, "stride", axes, i, 1);
    const int64_t dilation = setting(problem, "dilation", axes, i, 1);
    const int64_t extra = setting(problem, "output_padding", axes, i, 0);
    expect(extra < std::max(stride, dilation), "output_padding is ", problem.integers("output_padding"),
           ", but must be less than the stride or the dilation");
    int64_t& size = shape[i - axes];
    const int64_t taps = weight.dims[i - axes];
    expect(size >= 1 && std::max(size, taps) <= kLargestSetting, x.text, " and ", weight.text,
           ", but their spatial sizes must be from 1 to ", kLargestSetting);
    size =
        (size - 1) * stride + dilation * (taps - 1) + extra + 1 - 2 * setting(problem, "padding", axes, i, 0);
    expect(size >= 1, x.text, " and ", weight.text, ": the padding leaves no result in spatial dimension ",
           i);
  }
  return Shape(shape);
}

void expect_dtype(const Problem& problem, const char* name, DType dtype, const char* like) {
  if (!problem.has(name)) return;
  expect<WrongType>(problem[name].dtype == dtype, name, " has dtype ", problem[name].dtype, ", but ", like,
                    " has dtype ", dtype);
}

/// `layout` with a batch dimension, and with spatial dimensions of size 1 put before its own `axes`.
Operand lift(const char* argument, const Layout& layout, int axes) {
  Operand lifted;
  static_cast<Layout&>(lifted) = layout;
  lifted.argument = argument;
  lifted.shape = {1, 1, 1, 1, 1};
  lifted.strides = {0, 0, 0, 0, 0};
  for (int back = 1; back <= layout.rank(); ++back) {
    const int place = back <= axes ? 5 - back : axes + 2 - back;
    lifted.shape[place] = layout.shape[-back];
    lifted.strides[place] = layout.strides[-back];
  }
  return lifted;
}

Layout in_format(DType dtype, Device device, const Dims& shape, int axes, Format format) {
  Layout layout(dtype, device, shape);
  if (format != Format::channels_last || layout.numel() == 0) return layout;
  const int channels = layout.rank() - axes - 1;
  layout.strides[channels] = 1;
  for (int i = channels + 1; i < layout.rank(); ++i) layout.strides[i] *= shape[channels];
  return layout;
}

Format first_known(std::initializer_list<const Operand*> operands) {
  for (const Operand* operand : operands) {
    if (*operand && operand->format() != Format::either) return operand->format();
  }
  return Format::channels_first;
}

void lower_epilogue(const Problem& problem, Convolution& conv) {
  const Layout& out = conv.new_result;
  expect<WrongType>(conv.activation == Activation::none || is_floating(conv.dtype), "activation is '",
                    name_of(conv.activation), "', which needs a floating-point dtype, not ", conv.dtype);
  expect_dtype(problem, "bias", out.dtype, "the result");
  expect_dtype(problem, "residual", out.dtype, "the result");
  if (problem.has("bias")) {
    const Layout& bias = problem["bias"];
    const int64_t channels = conv.result().shape[1];
    expect(bias.shape == Dims{channels}, "bias has shape ", bias.shape, ", but must have shape [", channels,
           "]: one value for each output channel");
    conv.bias = lift("bias", bias, 0);
    conv.bias.shape = conv.result().shape;
  }
  if (problem.has("affine")) {
    const Layout& affine = problem["affine"];
    expect<WrongType>(is_floating(conv.dtype), "x has dtype ", conv.dtype, ", but must be floating-point");
    expect_dtype(problem, "affine", is_half(conv.dtype) ? DType::float32 : conv.dtype, "the accumulator");
    expect(affine.shape == Dims{3, conv.out_channels} && affine.contiguous(), "affine is ", affine,
           ", but must be contiguous with shape [3,", conv.out_channels, "]: the biases, scales and shifts");
    conv.affine = lift("affine", affine, 0);
    conv.affine.shape = conv.y.shape;
    conv.affine.strides = {0, 1, 0, 0, 0};
  }
  if (problem.has("residual")) {
    Layout residual = problem["residual"];
    expect(residual.expands_to(out.shape), "residual has shape ", residual.shape,
           ", which doesn't broadcast to the result's shape ", out.shape);
    residual.strides = residual.broadcast_strides(out.shape);
    residual.shape = out.shape;
    conv.residual = lift("residual", residual, conv.axes);
  }
}

}  // namespace

Format Operand::format() const {
  if (shape[1] == 1 || strides[1] == 0) return Format::either;
  for (int axis = 4; axis > 1; --axis) {
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    return std::abs(strides[1]) < std::abs(strides[axis]) ? Format::channels_last : Format::channels_first;
  }
  return Format::either;
}

Operand Operand::packed(Format format) const {
  return lift(argument, in_format(dtype, device, shape, 3, format), 3);
}

bool Operand::is_packed(Format format) const {
  const Dims wanted = packed(format).strides;
  for (int i = 0; i < rank(); ++i) {
    if (shape[i] > 1 && strides[i] != wanted[i]) return false;
  }
  return true;
}

Convolution::Convolution(const Problem& problem) : activation(activation_of(problem)) {
  const bool transposed = problem.op().state<Direction>() == Direction::transposed;
  direction = transposed ? Direction::grad_input : problem.op().state<Direction>();
  const char* name_of_y = transposed ? "x" : "grad_output";
  const bool forward = direction == Direction::forward;
  const char* first = direction == Direction::grad_input ? "weight" : "x";
  dtype = problem[first].dtype;
  expect<WrongType>((is_floating(dtype) && !is_fp8(dtype)) || (forward && dtype == DType::int8), first,
                    " has dtype ", dtype, ", but must be float16, bfloat16, float32",
                    forward ? ", float64 or int8" : " or float64");
  expect_dtype(problem, forward ? "weight" : name_of_y, dtype, first);

  const Shape filter(problem, "weight", "weight_shape");
  axes = filter.dims.size() - 2;
  expect(axes >= 1 && axes <= 3, filter.text, ", but a weight must have 3, 4 or 5 dimensions");
  const Shape in = transposed ? transposed_shape(problem, filter, axes) : Shape(problem, "x", "input_shape");
  const bool batched = in.dims.size() == axes + 2;
  expect(batched || in.dims.size() == axes + 1, in.text, " and ", filter.text, ": the input must have ",
         axes + 2, " dimensions, or ", axes + 1, " without a batch");
  batch = batched ? in.dims[0] : 1;
  in_channels = in.dims[-axes - 1];
  out_channels = filter.dims[0];
  groups = setting_of_groups(problem);
  expect(out_channels % groups == 0, filter.text, ": its ", out_channels, transposed ? " input" : " output",
         " channels don't divide into ", groups, " groups");
  expect(in_channels % groups == 0 && in_channels / groups == filter.dims[1], in.text, " and ", filter.text,
         ": the input has ", in_channels, " channels, but groups=", groups, " needs ", groups, " × ",
         filter.dims[1]);

  Dims out_shape = in.dims.drop_last(axes + 1);
  out_shape.push_back(out_channels);
  Axis* const all[] = {&depth, &height, &width};
  for (int i = 0; i < axes; ++i)
    out_shape.push_back((*all[3 - axes + i] = axis_of(problem, in, filter, i)).out);
  if (transposed) {
    // With an output_padding of a stride or more, x has fewer positions than would fit.
    for (int i = 0; i < axes; ++i) all[3 - axes + i]->out = problem["x"].shape[i - axes];
  } else if (!forward) {
    expect(problem["grad_output"].shape == out_shape, "grad_output has shape ", problem["grad_output"].shape,
           ", but the convolution's output has shape ", out_shape);
  }

  const auto given = [&](const char* name) {
    return problem.has(name) ? lift(name, problem[name], axes) : Operand();
  };
  x = transposed ? Operand() : given("x");
  weight = given("weight");
  y = given(name_of_y);
  Operand& written = forward ? y : x ? weight : x;
  new_result = in_format(dtype == DType::int8 ? DType::int32 : dtype, problem.device(),
                         forward ? out_shape
                         : x     ? filter.dims
                                 : in.dims,
                         axes, format());
  written = lift("out",
                 problem.has("out") && problem["out"].shape == new_result.shape ? problem["out"] : new_result,
                 axes);
  lower_epilogue(problem, *this);
}

Format Convolution::format() const { return first_known({&x, &y, &weight}); }

void Convolution::require_terms() const {
  require(x.numel() > 0 && weight.numel() > 0 && y.numel() > 0, "a tensor is empty");
}

void Convolution::require_plain_images() const {
  require_terms();
  require(axes == 2, "it takes 2 spatial dimensions, not ", axes);
  require(height.dilation == 1 && width.dilation == 1, "dilation is ", Dims{height.dilation, width.dilation},
          ", not 1");
  for (const Axis& axis : {height, width}) {
    require(std::max(axis.stride, axis.padding_after) <= kWidestWindow, "a stride of ", axis.stride,
            " or padding of ", axis.padding_after, " is over ", kWidestWindow);
  }
  // Half of the range is left for the tiles that hang over an image's edge.
  const int64_t elements = std::max(x.numel(), y.numel()) / batch;
  require(elements < INT32_MAX / 2 && batch < INT32_MAX / 2, "a batch of ", batch, " images of ", elements,
          " elements is too large for its 32-bit indices");
}

Cost cost_at(const char* model, const Problem& problem, double flops_per_second) {
  return {.model = model,
          .trips = 4,
          .bytes = problem.bytes(),
          .math_clocks = h100::clocks_for(problem.flops(), flops_per_second)};
}

double matrix_flops_per_second(const Problem& problem, DType dtype) {
  if (size_of(dtype) <= 2) return 0.81 * h100::peak_flops(DType::float16, problem.precision());
  return 0.9 * h100::peak_flops(dtype, problem.precision());
}

}  // namespace opsmith::conv
