"""Softmax and attention in PyTorch: their meaning, their error scales, and the baselines for `bench`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._ops.common.patterns import longest_row, once_for_each_matrix, rows_of, widened
from opsmith.sparse._matrix import Matrix
from opsmith.spec import ErrorScale

_SCORES_AT_ONCE = 2**26


def _minus_row_max(A: Matrix) -> Tensor:
    values, rows = widened(A.values), rows_of(A)
    row_max = values.new_full((A.shape[0],), -torch.inf).scatter_reduce(0, rows, values.detach(), "amax")
    return values - torch.where(row_max == -torch.inf, 0, row_max)[rows]


def softmax(A: Matrix) -> Tensor:
    weights, rows = _minus_row_max(A).exp(), rows_of(A)
    # index_add sums in order, which is far less accurate on a long row than PyTorch's dense softmax is.
    row_sum = weights.new_zeros(A.shape[0]).double().index_add(0, rows, weights.double()).to(weights.dtype)
    return (weights / torch.where(row_sum == 0, 1, row_sum)[rows]).to(A.dtype)


def softmax_scale(A: Matrix) -> ErrorScale:
    """Rounding an exponent moves the weight in proportion to that exponent."""
    return ErrorScale(softmax(A) * (1 + _minus_row_max(A).abs().nan_to_num(0, 0, 0)), longest_row(A))


def scale_for(q: Tensor, scale: float | None) -> float:
    return float(max(q.shape[-1], 1) ** -0.5) if scale is None else scale


def counts_of(mask: Matrix, like: Tensor) -> Tensor:
    """Returns a dense matrix that counts the mask's entries, since duplicates weigh more."""
    counts: Tensor = mask.with_values(like.new_ones(mask.nnz)).to_dense()
    return counts


def _weights(q: Tensor, k: Tensor, mask: Matrix, scale: float | None) -> Iterator[tuple[slice, Tensor]]:
    """Yields the attention weights of a few heads at a time, with batch and heads flattened."""
    q, k = widened(q).flatten(0, 1), widened(k).flatten(0, 1)
    counts = counts_of(mask, q)
    seen, offsets = counts > 0, counts.log()
    unseen = torch.where(seen.any(1, keepdim=True), -torch.inf, 0)
    step = max(_SCORES_AT_ONCE // max(counts.numel(), 1), 1)
    for first in range(0, max(len(q), 1), step):
        heads = slice(first, first + step)
        scores = torch.where(seen, q[heads] @ k[heads].mT * scale_for(q, scale) + offsets, unseen)
        yield heads, torch.where(seen, scores.softmax(-1), 0)


def _weighted_sums(weights: Tensor, values: Tensor, mask: Matrix) -> Tensor:
    """A value that isn't finite reaches only the queries that see its key."""
    if (finite := values.isfinite()).all():
        return weights @ values
    sums, seen = weights @ values.where(finite, 0), counts_of(mask, weights) > 0
    for key in (~finite).any(2).any(0).nonzero().flatten().tolist():
        terms = weights[:, :, key, None] * values[:, None, key]
        sums = sums + terms.where(seen[:, key, None] & ~finite[:, None, key], 0)
    return sums


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Matrix, scale: float | None = None) -> Tensor:
    values = widened(v).flatten(0, 1)
    parts = [_weighted_sums(weights, values[heads], mask) for heads, weights in _weights(q, k, mask, scale)]
    return torch.cat(parts).view(*q.shape[:-1], v.shape[-1]).to(q.dtype)


def attention_scale(q: Tensor, k: Tensor, v: Tensor, mask: Matrix, scale: float | None = None) -> ErrorScale:
    """A score's error changes its weight and the row sum. Tensor cores also round the weights."""
    queries, keys, values = (x.abs().nan_to_num(0, 0).flatten(0, 1) for x in (q, k, v))
    plain, moved = [], []
    for heads, weights in _weights(q, k, mask, scale):
        shifts = weights * (queries[heads] @ keys[heads].mT) * abs(scale_for(q, scale))
        plain.append(weights @ values[heads])
        moved.append(shifts @ values[heads] + shifts.sum(-1, keepdim=True) * plain[-1])
    sizes, errors = (torch.cat(parts).unflatten(0, q.shape[:2]) for parts in (plain, moved))
    return ErrorScale(sizes + errors, max(q.shape[-1], longest_row(mask)), stages=sizes)


@once_for_each_matrix
def _as_booleans(mask: Matrix) -> Tensor:
    return counts_of(mask, mask.values.float()) > 0


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Matrix, scale: float | None = None) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, _as_booleans(mask), scale=scale)


@once_for_each_matrix
def _as_blocks(mask: Matrix) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    allowed = _as_booleans(mask)
    ahead = mask.indices - rows_of(mask)
    least, most = (int(ahead.min()), int(ahead.max())) if mask.nnz else (0, 0)
    # A window is given as a formula, as its users would give it, which is quicker than looking it up.
    is_window = torch.equal(allowed, torch.ones_like(allowed).triu(least).tril(most))

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key - query >= least) & (key - query <= most) if is_window else allowed[query, key]

    return create_block_mask(sees, None, None, *mask.shape, device=mask.device)


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


def flex(q: Tensor, k: Tensor, v: Tensor, mask: Matrix, scale: float | None = None) -> Tensor:
    if not q.is_cuda:
        raise NotImplementedError("it is timed only on a GPU")
    result: Tensor = _compiled_flex()(q, k, v, block_mask=_as_blocks(mask), scale=scale)
    return result
