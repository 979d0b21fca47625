// The signatures of convolution and its gradients. Convolution's constructor holds the rules for their
// arguments.
#include "convolution.h"

namespace opsmith::conv {
namespace {

Result describe(const Problem& problem) {
  const Convolution conv(problem);
  double flops = 2.0 * static_cast<double>(conv.batch) * static_cast<double>(conv.weight.numel());
  for (const Axis& axis : {conv.depth, conv.height, conv.width}) flops *= static_cast<double>(axis.out);
  return {.outputs = {conv.new_result}, .flops = flops};
}

Parameter stride() { return integers("stride").defaults_to(1); }
Parameter padding() { return integers("padding").or_words("same valid").defaults_to(0); }
Parameter dilation() { return integers("dilation").defaults_to(1); }
Parameter groups() { return integer("groups").defaults_to(1); }
Parameter fused_activation() { return activation().as(Role::activation); }
Parameter residual() { return input("residual").optional().in_place().as(Role::residual); }

constexpr Direction kForward = Direction::forward;
constexpr Direction kGradInput = Direction::grad_input;
constexpr Direction kGradWeight = Direction::grad_weight;
constexpr Direction kTransposed = Direction::transposed;

const Operator forward{"conv",
                       {input("x"), input("weight"), input("bias").optional().as(Role::bias), stride(),
                        padding(), dilation(), groups(), fused_activation(), residual(), precision("conv")},
                       describe,
                       {.state = &kForward}};

/// The compiler backend's form of a convolution with batch normalisation. It is an operator of its own, since
/// a user's kernel for `conv` would accept an input that it doesn't know of, and ignore it.
const Operator scaled{"_scaled_conv",
                      {input("x"), input("weight"), input("affine").keeps_dtype(), stride(), padding(),
                       dilation(), groups(), fused_activation(), residual(), precision("conv")},
                      describe,
                      {.state = &kForward}};

const Operator grad_input{"conv_grad_input",
                          {integers("input_shape"), input("weight"), input("grad_output"), stride(),
                           padding(), dilation(), groups(), precision("conv")},
                          describe,
                          {.state = &kGradInput}};

const Operator grad_weight{"conv_grad_weight",
                           {input("x"), integers("weight_shape"), input("grad_output"), stride(), padding(),
                            dilation(), groups(), precision("conv")},
                           describe,
                           {.state = &kGradWeight}};

const Operator transposed{"conv_transpose",
                          {input("x"), input("weight"), input("bias").optional().as(Role::bias), stride(),
                           integers("padding").defaults_to(0), integers("output_padding").defaults_to(0),
                           groups(), dilation(), fused_activation(), residual(), precision("conv")},
                          describe,
                          {.state = &kTransposed}};

}  // namespace
}  // namespace opsmith::conv
