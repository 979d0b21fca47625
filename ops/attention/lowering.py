"""Lowers `scaled_dot_product_attention` whole, before PyTorch chooses a kernel or converts the mask."""

from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.native import core
from opsmith._torch.graphs import aten
from opsmith._torch.lowering import Emitter, Epilogue, Fallbacks, Lowering
from opsmith._torch.shapes import hint_of
from opsmith._torch.signature import Arguments

_OPERANDS = ("query", "key", "value")
_TILE = 128


def _misfit(values: Arguments) -> str:
    """Returns why `attention` would differ from the call of PyTorch, or "" if it wouldn't."""
    q, k, v = map(values.__getitem__, _OPERANDS)
    if values.get("dropout_p"):
        return "it has dropout"
    if any(x.dim() != 4 or x.shape[0] != q.shape[0] for x in (q, k, v)):
        return "its operands aren't [batch, heads, length, dim], with one batch size"
    if k.shape[1] != v.shape[1] or (k.shape[1] != q.shape[1] and not values.get("enable_gqa")):
        return "its heads differ, and aren't grouped"
    if values.get("is_causal") and (q.shape[2] != k.shape[2] or "attn_mask" in values):
        return "it is causal from the first key on, or has a mask besides"
    return ""


def loses(values: Arguments) -> str:
    """Returns why PyTorch's own kernels may be faster, or "" if there is no such reason."""
    q, _, v = operands = [values[name] for name in _OPERANDS]
    if not q.is_cuda or q.itemsize != 2 or not core.gpus()[q.device.index]["hopper"]:
        return "Opsmith's fastest attention needs half precision on Hopper"
    dims, mask = hint_of([q.shape[3], v.shape[3]]), values.get("attn_mask")
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if dims not in ([64, 64], [128, 128], *([] if trains else [[256, 256]])):
        return "its head size would be padded, or is too large for the fused backward pass"
    if hint_of(v.shape[2]) < _TILE or (hint_of(q.shape[2]) < _TILE and trains):
        return "its sequences are shorter than a tile"
    if dims == [64, 64] and mask is None and not trains and hint_of(q.shape[2]) >= _TILE:
        return "cuDNN's forward pass is faster for heads of 64 with no mask tensor"
    if not all(map(_has_vectors, operands)):
        return "its rows aren't aligned vectors"
    return (
        "its mask needs a gradient"
        if torch.is_grad_enabled() and mask is not None and mask.requires_grad
        else ""
    )


def _has_vectors(x: Tensor) -> bool:
    *steps, last, offset = hint_of([*x.stride(), x.storage_offset()])
    return bool(last == 1 and not any(each % 8 for each in (*steps, offset)))


def _lower(named: Arguments, emit: Emitter, _epilogue: Epilogue) -> Any:
    names = {
        "query": "q",
        "key": "k",
        "value": "v",
        "attn_mask": "mask",
        "is_causal": "causal",
        "scale": "scale",
    }
    return emit.operator(
        "attention", {ours: named[theirs] for theirs, ours in names.items() if theirs in named}
    )


COMPOSITES = {
    aten.scaled_dot_product_attention.default: Lowering(
        _lower, lambda values: loses(values) or _misfit(values)
    )
}
FALLBACKS = {"attention": Fallbacks()}
