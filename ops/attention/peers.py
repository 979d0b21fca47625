"""PyTorch's quickest ways to masked attention."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._ops.common.patterns import once_for_each_matrix, rows_of
from opsmith.sparse._matrix import Matrix

from .reference import counts_of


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
