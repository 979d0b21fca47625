"""The gradients of softmax and attention, from the sparse products. A backward gets a matrix as tensors."""

from collections.abc import Collection

import torch
from torch import Tensor

from opsmith._ops.common.patterns import widened
from opsmith._torch.operator import Rules

from .reference import scale_for

Pattern = tuple[Tensor, Tensor, int]


def _before_softmax(pattern: Pattern, grad: Tensor, weights: Tensor, ones: Tensor) -> Tensor:
    """A product with ones sums each row, and a sampled one hands the sums back to its entries."""
    ours = torch.ops.opsmith
    means = ours.spmm(*pattern, grad * weights, ones)
    result: Tensor = weights * (grad - ours.sddmm(*pattern, means, ones.T))
    return result


def of_softmax(
    grad: Tensor, A_indptr: Tensor, A_indices: Tensor, A_columns: int, out: Tensor
) -> dict[str, Tensor]:
    with torch.autocast(grad.device.type, enabled=False):
        pattern, grad = (A_indptr, A_indices, A_columns), widened(grad)
        return {"A_values": _before_softmax(pattern, grad, widened(out), grad.new_ones(A_columns, 1))}


def of_attention(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_indptr: Tensor,
    mask_indices: Tensor,
    mask_columns: int,
    needs: Collection[str],
    scale: float | None = None,
) -> dict[str, Tensor]:
    """A head at a time, whose weights are computed again, so that only one head's are ever held."""
    given = {"q": q, "k": k, "v": v}
    pattern = mask_indptr, mask_indices, mask_columns
    factor, ones = scale_for(q, scale), widened(grad.new_ones(mask_columns, 1))
    heads = zip(*(x.flatten(0, 1).unbind() for x in (grad, widened(q) * factor, k, v)), strict=True)
    with torch.autocast(grad.device.type, enabled=False):
        found = [_of_head(pattern, needs, ones, *map(widened, head)) for head in heads]
    if not found:
        return {name: torch.zeros_like(given[name]) for name in needs}
    stacked = {name: torch.stack([head[name] for head in found]).view(given[name].shape) for name in needs}
    return {name: x * factor if name == "q" else x for name, x in stacked.items()}


def _of_head(pattern: Pattern, needs: Collection[str], *tensors: Tensor) -> dict[str, Tensor]:
    """`q` is already scaled."""
    ours, (ones, grad, q, k, v) = torch.ops.opsmith, tensors
    weights = ours.sparse_softmax(*pattern, ours.sddmm(*pattern, q, k.T))
    # For a row of -inf, that softmax gives zeros where attention gave NaN.
    grad = grad.masked_fill(ours.spmm(*pattern, weights.detach(), ones) == 0, torch.nan)
    found = {"v": ours._spmm_transposed(*pattern, weights, grad)} if "v" in needs else {}
    if "q" in needs or "k" in needs:
        scores = _before_softmax(pattern, ours.sddmm(*pattern, grad, v.T), weights, ones)
        found |= {"q": ours.spmm(*pattern, scores, k), "k": ours._spmm_transposed(*pattern, scores, q)}
    return found


RULES = {
    "sparse_softmax": Rules(of_softmax, lambda A_values, **_: A_values),
    "sparse_attention": Rules(of_attention, lambda q, v, **_: q.new_empty(*q.shape[:-1], v.shape[-1])),
}
