"""The gradients and `vmap` rules of the matmul family. Autograd sums each gradient over its broadcasts."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.common.autograd import (
    Gradients,
    activation_gradient,
    batch_rows,
    can_save,
    forward_with_epilogue,
    with_rank,
)
from opsmith._ops.common.epilogue import ACTIVATIONS
from opsmith._ops.common.scales import in_blocks, scale_gradient, scaled
from opsmith._torch.autograd import Recorder
from opsmith._torch.operator import Rules
from opsmith._torch.signature import Arguments

from . import api, reference


def of_product(
    grad: Tensor, a: Tensor, b: Tensor, needs: Collection[str], precision: Any = None
) -> Gradients:
    grad = grad.to(a.dtype)  # the result may be wider
    left, right = a, b
    if b.dim() == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    found = {}
    if "a" in needs:
        found["a"] = api.matmul(grad, right.mH, precision=precision)
    if "b" in needs:
        if right.dim() == 2:  # one long sum, in place of a product for each matrix of the batch
            left, grad = left.flatten(0, -2), grad.flatten(0, -2)
        # In the layout of `b`, so that a weight's gradient needn't be copied into place.
        if right.stride(-2) == 1 and right.stride(-1) != 1:
            found["b"] = api.matmul(grad.mT, left.conj(), precision=precision).mT
        else:
            found["b"] = api.matmul(left.mH, grad, precision=precision)
        if b.dim() == 1:
            found["b"] = found["b"].squeeze(-1)
    return found


def of_added_product(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    needs: Collection[str],
    beta: Any = 1,
    alpha: Any = 1,
    precision: Any = None,
) -> Gradients:
    def times(factor: Any, tensor: Tensor) -> Tensor:
        return tensor if factor == 1 else tensor * (factor.conjugate() if tensor.is_complex() else factor)

    found = {name: times(alpha, x) for name, x in of_product(grad, a, b, needs, precision).items()}
    return found | ({"c": times(beta, grad)} if "c" in needs else {})


def of_layer(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Collection[str], precision: Any = None
) -> Gradients:
    """`grad` is the gradient of the activation's input."""
    wanted = [operand for operand, name in (("a", "x"), ("b", "weight")) if name in needs]
    product = of_product(grad, x, weight.t(), wanted, precision)
    found = {"bias": grad, "residual": grad}
    if "x" in needs:
        found["x"] = product["a"]
    if "weight" in needs:
        found["weight"] = product["b"].t()
    return found


def of_saving_layer(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    sums: Tensor,
    needs: Collection[str],
    activation: str | None = None,
    precision: Any = None,
    grad_sums: Tensor | None = None,
) -> Gradients:
    grad = _plus(activation_gradient(grad, sums, activation), grad_sums)
    return of_layer(grad, x, weight, needs, precision)


def of_saving_gated_layer(
    grad: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    sums: Tensor,
    up_sums: Tensor,
    needs: Collection[str],
    activation: str = "silu",
    grad_sums: Tensor | None = None,
    grad_up_sums: Tensor | None = None,
) -> Gradients:
    branches = (
        ("gate_weight", gate_weight, _plus(activation_gradient(grad * up_sums, sums, activation), grad_sums)),
        ("up_weight", up_weight, _plus(grad * ACTIVATIONS[activation](sums), grad_up_sums)),
    )
    found: Gradients = {}
    for name, weight, of_sums in branches:
        wanted = [each for each, given in (("x", "x"), ("weight", name)) if given in needs]
        branch = of_layer(of_sums, x, weight, wanted)
        if "weight" in branch:
            found[name] = branch["weight"]
        if "x" in branch:
            found["x"] = _plus(branch["x"], found.get("x"))
    return found


def of_gated_layer(
    grad: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    needs: Collection[str],
    activation: str = "silu",
) -> Gradients:
    """A call that names its kernel saves no pre-activations, so this recomputes them."""
    sums, up_sums = api.linear(x, gate_weight), api.linear(x, up_weight)
    return of_saving_gated_layer(grad, x, gate_weight, up_weight, sums, up_sums, needs, activation)


def _plus(first: Tensor, second: Tensor | None) -> Tensor:
    return first if second is None else first + second


def of_scaled_product(
    grad: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, needs: Collection[str]
) -> Gradients:
    """`a` and `b` get no gradient, since it would be rounded to 8 bits with no scale of its own."""
    found = {"bias": grad}
    if {"scale_a", "scale_b"}.isdisjoint(needs):
        return found
    if in_blocks(scale_a, scale_b, b.shape[-1]):
        operands = of_product(grad, scaled(a, scale_a, -2), scaled(b, scale_b, -1), ("a", "b"))
        found["scale_a"] = scale_gradient(operands["a"], a, scale_a, -2)
        found["scale_b"] = scale_gradient(operands["b"], b, scale_b, -1)
    else:
        one = scale_a.new_ones(())
        weighted = grad * api.scaled_matmul(a, b, one, one, out_dtype=torch.float32)
        by_row = scale_a[:, None] if scale_a.dim() == 1 else scale_a
        found["scale_a"] = (weighted * scale_b).sum_to_size(by_row.shape).reshape(scale_a.shape)
        found["scale_b"] = weighted * by_row
    return found


def _forward_gated(recorder: Recorder, arguments: Arguments) -> Any:
    return recorder.call_saving(arguments) if can_save(recorder, arguments) else recorder.call(arguments)


def _batch_product(arguments: Arguments, batched: Collection[str]) -> Arguments | None:
    """A vector becomes a matrix with one row or column, which leaves the order of the results as it is."""
    given = dict(arguments)
    for name, axis in (("a", -2), ("b", -1)):
        if given[name].dim() - (name in batched) == 1:
            if "c" in given:
                return None
            given[name] = given[name].unsqueeze(axis)
    rank = 1 + max(given[name].dim() - (name in batched) for name in "ab")
    if "a" not in batched and "b" not in batched:
        return None
    return given | {name: with_rank(given[name], rank) for name in batched}


RULES = {
    "matmul": Rules(of_product, reference.product, vmap=_batch_product),
    "addmm": Rules(of_added_product, reference.add_product, vmap=_batch_product),
    "linear": Rules(of_layer, reference.layer, of_saving_layer, forward_with_epilogue, batch_rows),
    "gated_linear": Rules(
        of_gated_layer, reference.gated_layer, of_saving_gated_layer, _forward_gated, batch_rows
    ),
    "scaled_matmul": Rules(of_scaled_product, reference.scaled_product),
}
