"""Under autocast, an operator gets its floating inputs in the low precision, if it takes them so."""

from typing import Any

import torch

from opsmith._runtime.native import core
from opsmith._torch.library import Registered
from opsmith._torch.shapes import placeholders
from opsmith._torch.signature import Arguments

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_chosen: dict[tuple[object, ...], torch.dtype | None] = {}


def call_cast(entry: Registered, arguments: Arguments, device: str) -> Any:
    low = torch.get_autocast_dtype(device)
    tensors = entry.signature.tensors(arguments)
    castable = [name for name, tensor in tensors.items() if tensor.dtype in _CASTABLE]
    key = (entry, device, low, *((name, tensor.dtype) for name, tensor in tensors.items()))
    with torch._C._DisableAutocast():
        if key not in _chosen:
            # None leaves them as they are.
            choices = (
                dtype for dtype in (low, None, torch.float32) if _takes(entry, arguments, castable, dtype)
            )
            try:
                _chosen[key] = next(choices)
            except StopIteration:
                return entry(arguments)  # to say what is wrong
        if (dtype := _chosen[key]) is None:
            return entry(arguments)
        cast = arguments | {name: tensors[name].to(dtype) for name in castable if name != "residual"}
        if "residual" in castable and entry.built_in and tensors["residual"].dtype != dtype:
            # As in PyTorch, where autocast leaves additions alone and the residual stream stays wide.
            residual = cast.pop("residual")
            result = entry(cast)
            return result + residual.expand_as(result)
        return entry(cast | {name: cast[name].to(dtype) for name in castable})


def _takes(entry: Registered, arguments: Arguments, names: list[str], dtype: torch.dtype | None) -> bool:
    described = placeholders(entry, arguments, on_host=not core.gpus())
    for name in names if dtype else ():
        x = described[name]
        described[name] = core.placeholder(x.shape, x.strides, 0, str(dtype), x.device)
    try:
        return bool(entry.operator.survey(**described | {"kernel": None})["candidates"])
    except (TypeError, ValueError, core.Unsupported):
        return False
