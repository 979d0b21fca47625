"""What the grouped products mean in PyTorch."""

import itertools

import torch
from torch import Tensor

from opsmith._torch import compat
from opsmith.spec import ErrorScale


def _spans(offsets: Tensor, limit: int) -> list[slice]:
    ends = itertools.accumulate((min(end, limit) for end in offsets.tolist()), max, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def product(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    result = empty_product(a, b, offsets, out_dtype).zero_()
    a, b = a.to(result.dtype), b.to(result.dtype)
    for group, span in enumerate(_spans(offsets, len(a if b.dim() == 3 else b))):
        if b.dim() == 3:
            result[span] = a[span] @ b[group]
        else:
            result[group] = a[:, span] @ b[span]
    return result


def empty_product(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    groups = offsets.shape if b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=out_dtype)


def fast_product(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if a.is_cuda and a.dtype == torch.bfloat16 and not out_dtype:
        result: Tensor = compat.grouped_mm(a, b, offsets)
        return result
    return product(a, b, offsets, out_dtype)


def product_scale(a: Tensor, b: Tensor, offsets: Tensor) -> ErrorScale:
    return ErrorScale(product(a.abs(), b.abs(), offsets), a.shape[1])
