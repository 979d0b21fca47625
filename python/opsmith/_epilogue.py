"""The bias, activation and residual that built-in operators fuse, as their specs need them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.spec import ErrorScale

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
STEEPEST = 1.13  # no activation's slope is greater


def before_activation(grad: Tensor, value: Tensor, activation: str | None) -> Tensor:
    """The gradient of the value that was activated, from that of the result."""
    aten, result = torch.ops.aten, grad
    if activation == "relu":
        result = aten.threshold_backward(grad, value, 0)
    elif activation == "sigmoid":
        result = aten.sigmoid_backward(grad, value.sigmoid())
    elif activation == "silu" and torch.is_grad_enabled():  # PyTorch's one kernel has no derivative
        result = grad * value.sigmoid() * (1 + value * (-value).sigmoid())
    elif activation == "silu":
        result = aten.silu_backward(grad, value)
    elif activation:
        result = aten.gelu_backward(grad, value, approximate="tanh" if activation == "gelu_tanh" else "none")
    return result


def epilogue_scale(
    value: Tensor,
    summed: Tensor,
    terms: int,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> ErrorScale:
    """For `activation(value + bias) + residual`, where `summed` is the magnitude of `value`'s terms."""
    stages = torch.zeros_like(summed)
    if bias is not None:
        stages, summed, value = value.abs(), summed + bias.abs(), value + bias
    if activation:
        stages, summed = (stages + value.abs()) * STEEPEST, summed * STEEPEST
        value = ACTIVATIONS[activation](value)
        summed = summed + value.abs()
    if residual is not None:
        stages, summed = stages + value.abs(), summed + residual.abs()
    return ErrorScale(summed, terms, stages)
