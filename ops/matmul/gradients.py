"""The gradients of the matmul family. Autograd sums each over the dimensions that were broadcast."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

import opsmith
from opsmith._epilogue import ACTIVATIONS, before_activation

Gradients = dict[str, Tensor]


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
        found["a"] = opsmith.matmul(grad, right.mH, precision=precision)
    if "b" in needs:
        if right.dim() == 2:  # one long sum, in place of a product for each matrix of the batch
            left, grad = left.flatten(0, -2), grad.flatten(0, -2)
        # In the layout of `b`, so that a weight's gradient needn't be copied into place.
        if right.stride(-2) == 1 and right.stride(-1) != 1:
            found["b"] = opsmith.matmul(grad.mT, left.conj(), precision=precision).mT
        else:
            found["b"] = opsmith.matmul(left.mH, grad, precision=precision)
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
    """`grad` is from before the activation."""
    wanted = [operand for operand, name in (("a", "x"), ("b", "weight")) if name in needs]
    product = of_product(grad, x, weight.t(), wanted, precision)
    found = {"bias": grad, "residual": grad}
    if "x" in needs:
        found["x"] = product["a"]
    if "weight" in needs:
        found["weight"] = product["b"].t()
    return found


def of_training_layer(
    grads: tuple[Tensor | None, ...],
    x: Tensor,
    weight: Tensor,
    sums: Tensor,
    needs: Collection[str],
    activation: str | None = None,
    precision: Any = None,
) -> Gradients:
    grad, of_sums = grads
    through = None if grad is None else before_activation(grad, sums, activation)
    return of_layer(_total(sums, through, of_sums), x, weight, needs, precision)


def of_gated_training_layer(
    grads: tuple[Tensor | None, ...],
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    sums: Tensor,
    up_sums: Tensor,
    needs: Collection[str],
    activation: str = "silu",
) -> Gradients:
    grad, *own = grads
    throughs: list[Tensor | None] = [None, None]
    if grad is not None:
        throughs = [before_activation(grad * up_sums, sums, activation), grad * ACTIVATIONS[activation](sums)]
    found: Gradients = {}
    weights = {"gate_weight": gate_weight, "up_weight": up_weight}
    for (name, weight), *parts in zip(weights.items(), throughs, own, strict=True):
        wanted = [each for each, given in (("x", "x"), ("weight", name)) if given in needs]
        branch = of_layer(_total(sums, *parts), x, weight, wanted)
        if "weight" in branch:
            found[name] = branch["weight"]
        if "x" in branch:
            found["x"] = _total(x, found.get("x"), branch["x"])
    return found


def of_gated_layer(
    grad: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    needs: Collection[str],
    activation: str = "silu",
) -> Gradients:
    """For a call that named its kernel. That kept no sums, so they are computed again."""
    sums, up_sums = opsmith.linear(x, gate_weight), opsmith.linear(x, up_weight)
    return of_gated_training_layer(
        (grad, None, None), x, gate_weight, up_weight, sums, up_sums, needs, activation
    )


def _total(like: Tensor, *parts: Tensor | None) -> Tensor:
    """The kept sums have gradients of their own only in a second derivative."""
    given = [part for part in parts if part is not None]
    return sum(given[1:], given[0]) if given else torch.zeros_like(like)


def of_scaled_product(
    grad: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, needs: Collection[str]
) -> Gradients:
    """None for `a` or `b`: it would have to be rounded to 8 bits, with no scale of its own."""
    found = {"bias": grad}
    if "scale_a" in needs or "scale_b" in needs:
        one = scale_a.new_ones(())
        weighted = grad * opsmith.scaled_matmul(a, b, one, one, out_dtype=torch.float32)
        by_row = scale_a[:, None] if scale_a.dim() == 1 else scale_a
        found["scale_a"] = (weighted * scale_b).sum_to_size(by_row.shape).reshape(scale_a.shape)
        found["scale_b"] = weighted * by_row
    return found
