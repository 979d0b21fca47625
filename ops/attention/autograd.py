"""The gradients of softmax and attention, from the sparse products. A backward gets a matrix as tensors."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.common.autograd import Gradients, Pattern, opsmith_ops
from opsmith._ops.common.patterns import widened
from opsmith._torch.operator import Rules

from .reference import scale_for


def _softmax_backward(A: Pattern, grad: Tensor, weights: Tensor, ones: Tensor) -> Tensor:
    """An SpMM with ones sums each row, and an SDDMM with ones broadcasts the sums to the row's entries."""
    means = opsmith_ops.spmm(*A, grad * weights, ones)
    result: Tensor = weights * (grad - opsmith_ops.sddmm(*A, means, ones.T))
    return result


def of_softmax(grad: Tensor, A: Pattern, out: Tensor) -> Gradients:
    with torch.autocast(grad.device.type, enabled=False):
        grad, columns = widened(grad), A[-1]
        return {"A_values": _softmax_backward(A, grad, widened(out), grad.new_ones(columns, 1))}


def of_attention(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Pattern, needs: Collection[str], scale: Any = None
) -> Gradients:
    """Recomputes the attention weights one head at a time, so that only one head's are in memory."""
    given, factor = {"q": q, "k": k, "v": v}, scale_for(q, scale)
    heads = zip(*(x.flatten(0, 1).unbind() for x in (grad, widened(q) * factor, k, v)), strict=True)
    with torch.autocast(grad.device.type, enabled=False):
        found = [_of_head(mask, needs, *map(widened, head)) for head in heads]
    if not found:
        return {name: torch.zeros_like(given[name]) for name in needs}
    stacked = {name: torch.stack([head[name] for head in found]).view(given[name].shape) for name in needs}
    return {name: x * factor if name == "q" else x for name, x in stacked.items()}


def _of_head(A: Pattern, needs: Collection[str], grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    """`q` is already scaled."""
    weights = opsmith_ops.sparse_softmax(*A, opsmith_ops.sddmm(*A, q, k.T))
    ones = grad.new_ones(k.shape[0], 1)
    # For a row of -inf, that softmax gives zeros where attention gave NaN.
    grad = grad.masked_fill(opsmith_ops.spmm(*A, weights.detach(), ones) == 0, torch.nan)
    found = {"v": opsmith_ops._spmm_transposed(*A, weights, grad)} if "v" in needs else {}
    if "q" in needs or "k" in needs:
        scores = _softmax_backward(A, opsmith_ops.sddmm(*A, grad, v.T), weights, ones)
        found |= {"q": opsmith_ops.spmm(*A, scores, k), "k": opsmith_ops._spmm_transposed(*A, scores, q)}
    return found


RULES = {
    "sparse_softmax": Rules(of_softmax, lambda A_values, **_: A_values),
    "sparse_attention": Rules(of_attention, lambda q, v, **_: q.new_empty(*q.shape[:-1], v.shape[-1])),
}
