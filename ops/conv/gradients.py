"""The gradients of convolution, and of its gradients: each of the three operators is the others' adjoint."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

import opsmith

Gradients = dict[str, Tensor]


def of_convolution(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Collection[str], activation: Any = None, **window: Any
) -> Gradients:
    """`grad` is from before the activation."""
    found = {"residual": grad}
    if "x" in needs:
        found["x"] = opsmith.conv_grad_input(x.shape, weight, grad, **window)
    if "weight" in needs:
        found["weight"] = opsmith.conv_grad_weight(x, weight.shape, grad, **window)
    if "bias" in needs:
        channels = grad.dim() - weight.dim() + 1
        found["bias"] = grad.sum([axis for axis in range(grad.dim()) if axis != channels])
    return found


def of_input_gradient(
    grad: Tensor,
    input_shape: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    needs: Collection[str],
    **window: Any,
) -> Gradients:
    found = {}
    if "weight" in needs:
        found["weight"] = opsmith.conv_grad_weight(grad, weight.shape, grad_output, **window)
    if "grad_output" in needs:
        found["grad_output"] = opsmith.conv(grad, weight, **window)
    return found


def of_weight_gradient(
    grad: Tensor,
    x: Tensor,
    weight_shape: Sequence[int],
    grad_output: Tensor,
    needs: Collection[str],
    **window: Any,
) -> Gradients:
    found = {}
    if "x" in needs:
        found["x"] = opsmith.conv_grad_input(x.shape, grad, grad_output, **window)
    if "grad_output" in needs:
        found["grad_output"] = opsmith.conv(x, grad, **window)
    return found
