"""The gradients of the sparse products. A backward gets a matrix as tensors, so that it can be traced."""

from collections.abc import Collection

import torch
from torch import Tensor

from opsmith._ops.common.autograd import Gradients
from opsmith._ops.common.patterns import widened
from opsmith._torch.operator import Rules


def of_product(
    grad: Tensor,
    A_indptr: Tensor,
    A_indices: Tensor,
    A_columns: int,
    A_values: Tensor,
    x: Tensor,
    needs: Collection[str],
    reduce: str = "sum",
) -> Gradients:
    if reduce not in ("sum", "mean"):
        return _of_extremes(grad, A_indptr, A_indices, A_values, x, largest="max" in reduce)
    if reduce == "mean":
        grad = (widened(grad) / A_indptr.diff().clamp(min=1)[:, None]).to(grad.dtype)
    found, pattern = {}, (A_indptr, A_indices, A_columns)
    if "x" in needs:
        found["x"] = torch.ops.opsmith._spmm_transposed(*pattern, A_values, grad)
    if "A_values" in needs:
        found["A_values"] = torch.ops.opsmith.sddmm(*pattern, grad, x.T)
    return found


def of_transposed_product(
    grad: Tensor,
    A_indptr: Tensor,
    A_indices: Tensor,
    A_columns: int,
    A_values: Tensor,
    x: Tensor,
) -> Gradients:
    ours, pattern = torch.ops.opsmith, (A_indptr, A_indices, A_columns)
    return {"A_values": ours.sddmm(*pattern, x, grad.T), "x": ours.spmm(*pattern, A_values, grad)}


def of_sampled(
    grad: Tensor,
    A_indptr: Tensor,
    A_indices: Tensor,
    A_columns: int,
    x: Tensor,
    y: Tensor,
    needs: Collection[str],
) -> Gradients:
    found, pattern = {}, (A_indptr, A_indices, A_columns)
    if "x" in needs:
        found["x"] = torch.ops.opsmith.spmm(*pattern, grad, y.T)
    if "y" in needs:
        found["y"] = torch.ops.opsmith._spmm_transposed(*pattern, grad, x).T
    return found


def _of_extremes(
    grad: Tensor, indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, *, largest: bool
) -> Gradients:
    """Terms that tie share a gradient equally. It holds every term at once: entries × width."""
    rows = torch.repeat_interleave(indptr.diff().long(), output_size=indices.shape[0])
    values, gathered, grad = widened(values)[:, None], widened(x)[indices], widened(grad)
    terms = (values * gathered).detach()
    best = torch.zeros_like(grad).scatter_reduce(
        0, rows[:, None].expand_as(terms), terms, "amax" if largest else "amin", include_self=False
    )
    won = (terms == best[rows]) | terms.isnan()  # A NaN beats any number.
    ties = torch.zeros_like(grad).index_add(0, rows, won.to(grad.dtype)).clamp(min=1)
    share = (grad / ties)[rows]
    return {
        "A_values": torch.where(won, share * gathered, 0).sum(1),
        "x": grad.new_zeros(x.shape).index_add(0, indices, torch.where(won, share * values, 0)),
    }


RULES = {
    "spmm": Rules(of_product, lambda A_indptr, x, **_: x.new_empty(A_indptr.shape[0] - 1, x.shape[1])),
    "_spmm_transposed": Rules(
        of_transposed_product,
        lambda A_columns, x, **_: x.new_empty(A_columns, x.shape[1]),
        shown_as="spmm_transposed",
    ),
    "sddmm": Rules(of_sampled, lambda A_indices, **_: A_indices),
}
