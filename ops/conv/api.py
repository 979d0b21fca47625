"""Convolution and its gradients."""

from collections.abc import Sequence
from typing import Any, Literal

from opsmith._ops.common.types import Activation, Array, Precision
from opsmith._runtime.operators import Function

PerAxis = int | Sequence[int]
Padding = PerAxis | Literal["same", "valid"]

_conv = Function("conv")
_transposed = Function("conv_transpose")
_grad_input = Function("conv_grad_input")
_grad_weight = Function("conv_grad_weight")


def conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: Activation | None = None,
    residual: Any = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`activation(convolution + bias) + residual`, as `conv1d`, `conv2d` and `conv3d` of PyTorch define it.

    The weight's rank says which of the three it is. The result has the memory format of `x`, and int8 gives
    int32. `residual` may be `out`.
    """
    result: Array = _conv(
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        activation,
        residual,
        precision,
        out=out,
        kernel=kernel,
    )
    return result


def conv_transpose(
    x: Array,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: Activation | None = None,
    residual: Any = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`activation(transposed convolution + bias) + residual`, as PyTorch's `conv_transpose2d` and its like.

    The weight is [input channels, output channels / groups, *taps].
    """
    window = stride, padding, output_padding, groups, dilation
    result: Array = _transposed(
        x, weight, bias, *window, activation, residual, precision, out=out, kernel=kernel
    )
    return result


def conv_grad_input(
    input_shape: Sequence[int],
    weight: Array,
    grad_output: Any,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `conv` with respect to an input of `input_shape`, in the format of `grad_output`."""
    result: Array = _grad_input(
        input_shape, weight, grad_output, stride, padding, dilation, groups, precision, out=out, kernel=kernel
    )
    return result


def conv_grad_weight(
    x: Array,
    weight_shape: Sequence[int],
    grad_output: Any,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `conv` with respect to a weight of `weight_shape`, in the memory format of `x`."""
    result: Array = _grad_weight(
        x, weight_shape, grad_output, stride, padding, dilation, groups, precision, out=out, kernel=kernel
    )
    return result
