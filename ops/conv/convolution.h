// The one form to which the family's operators are lowered, so that a kernel can serve them all.
#pragma once

#include "../common/epilogue.h"
#include "opsmith/activation.h"
#include "opsmith/kernel.h"

namespace opsmith::conv {

inline constexpr const char* kAllDirections = "conv _scaled_conv conv_grad_input conv_grad_weight";
inline constexpr const char* kAllOperators =
    "conv _scaled_conv conv_grad_input conv_grad_weight conv_transpose";

/// Which of y, x and the weight is computed from the other two. An operator that declares `transposed` is
/// lowered to `grad_input` with an epilogue: its input is y, and its result is x.
enum class Direction : uint8_t { forward, grad_input, grad_weight, transposed };

/// Output position `o` reads input position `o * stride - padding + tap * dilation`.
struct Axis {
  int64_t in = 1;
  int64_t out = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  int64_t padding_after = 0;
};

/// A convolution's sizes, as a plain value that a device kernel can take. Missing axes have size 1.
struct Geometry {
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  Axis depth, height, width;
};

enum class Format : uint8_t { either, channels_first, channels_last };

/// One of a call's tensors, with five dimensions: batch, channels, depth, height and width.
struct Operand : Layout {
  const char* argument = nullptr;  ///< the parameter's name; null if the operand is absent

  explicit operator bool() const { return argument != nullptr; }
  /// `either` if there is one channel or one pixel.
  Format format() const;
  /// The same tensor, packed in that format and fully aligned.
  Operand packed(Format format) const;
  /// Whether its strides are those of `packed(format)`.
  bool is_packed(Format format) const;
  void* data(const Call& call) const { return argument ? call[argument].data : nullptr; }
};

/// y = activation(x ⋆ weight + bias) + residual, or activation(affine(x ⋆ weight)) + residual. In a gradient,
/// each name stands for the tensor or its gradient.
struct Convolution : Geometry {
  /// Throws InvalidArgument or WrongType unless the arguments fit together.
  explicit Convolution(const Problem& problem);

  Direction direction = Direction::forward;
  DType dtype = DType::float32;  ///< of the two factors
  int axes = 0;                  ///< how many the call has: the last ones of depth, height and width
  Operand x, weight, y;
  Operand bias, residual;  ///< broadcast to the shape of the result
  Operand affine;          ///< its first row, broadcast in the same way
  Activation activation = Activation::none;
  Layout new_result;  ///< what the call returns when it is given no `out`

  const Operand& result() const {
    return direction == Direction::forward ? y : direction == Direction::grad_input ? x : weight;
  }
  /// Whether the epilogue has more than steps by channel and a ReLU, which cost a kernel next to nothing.
  bool has_costly_epilogue() const {
    return residual || (activation != Activation::none && activation != Activation::relu);
  }
  bool has_epilogue() const { return bias || affine || residual || activation != Activation::none; }
  /// That of x, unless it could be either.
  Format format() const;
  /// Declines a call with nothing to sum, which only the general kernels take.
  void require_terms() const;
  /// Declines what isn't a 2-D convolution without dilation, or has an image that 32 bits can't index.
  void require_plain_images() const;
};

/// The cost of a kernel that moves each operand once, and reaches this rate.
Cost cost_at(const char* model, const Problem& problem, double flops_per_second);
/// What a well-fed matrix product reaches at the problem's dtype and precision.
double matrix_flops_per_second(const Problem& problem, DType dtype);

}  // namespace opsmith::conv
